"""Rewrites the head's dynamic filters and attention as Scans over chunks of boxes, which fit in a CPU's cache.

`templates` explains the tensor names `turn`, `turns` and `each`. A tensor named `*_dealt` has been reshaped into
chunks, (turns, each, ...).
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .editing import add_gemm_without_bias, array_of, inputs_of, name_of, producer_of, sole_reader
from .templates import EQUAL_CHUNKS, add_function_call, boxes_per_chunk

_MAX_QUERIES_PER_CHUNK = 128

_FILTER = """({inputs}, narrow, widen, narrow_bias, widen_bias, {norms}) => (filtered) {{
    # The chunk size is the largest of `sizes` that divides the number of boxes, so that no padding is needed.
    count = Shape<end = 1>(narrow)
    sizes = Constant<value_ints = {sizes}>()
    zero = Constant<value_ints = [0]>()
    left = Mod(count, sizes)
    divides = Equal(left, zero)
    divisors = Where(divides, sizes, zero)
    each = ReduceMax(divisors)
    turns = Div(count, each)
    {chunking}
    narrow_shape = Constant<value_ints = [{width}, {dynamic}]>()
    widen_shape = Constant<value_ints = [{dynamic}, {width}]>()
    narrow_shift = Reshape(narrow_bias, narrow_shape)
    widen_shift = Reshape(widen_bias, widen_shape)
    rois_shape = Constant<value_ints = [-1, {bins}, {width}]>()
    filtered = Scan<num_scan_inputs = {scanned_count}, body = filter ({turn_inputs}) => (turn_filtered) {{
        {pooling}
        first = Add(turn_narrow, narrow_shift)
        narrowed = MatMul(turn_rois, first)
        narrow_normed = LayerNormalization<epsilon = {epsilons[0]:e}>(narrowed, narrow_gain, narrow_offset)
        hidden = Relu(narrow_normed)
        second = Add(turn_widen, widen_shift)
        widened = MatMul(hidden, second)
        wide_normed = LayerNormalization<epsilon = {epsilons[1]:e}>(widened, wide_gain, wide_offset)
        {finish}
    }}>({scanned})
}}"""

_RESHAPE_TO_CHUNKS = """
    {name}_box = Constant<value_ints = {shape}>()
    {name}_dealt_shape = Concat<axis = 0>(turns, each, {name}_box)
    {name}_dealt = Reshape({source}, {name}_dealt_shape)"""

# The pooling's rows and weights were padded for its Scan, so they are first cut back to the number of boxes.
_DROP_PADDING = """
    {name}_by_box = Constant<value_ints = [-1, {length}]>()
    {name}_filled = Reshape({name}, {name}_by_box)
    {name}_cut = Slice({name}_filled, zero, count)"""

_POOL = """cells = Gather(table, turn_rows)
        pooled = MatMul(turn_weights, cells)
        turn_rois = Reshape(pooled, rois_shape)"""


@dataclass
class FilterNodes:
    """The nodes of one stage's dynamic filter: two per-box products, each followed by a norm and a ReLU."""

    products: list[ir.Node]
    norms: list[ir.Node]
    result: ir.Value
    bins: int  # in each RoI
    samples: int  # in each bin; 0 for adaptive pooling


def _dynamic_product(product: ir.Node) -> ir.Node | None:
    """Return the Gemm with a bias that computes this product's per-box matrices, if nothing else reads it."""
    reshape = producer_of(inputs_of(product)[1], "Reshape")
    if reshape is None:
        return None
    gemm = producer_of(inputs_of(reshape)[0], "Gemm")
    if gemm is None or len(inputs_of(gemm)) != 3 or not sole_reader(gemm.outputs[0], "Reshape"):
        return None
    return gemm


def filter_after(pooling: ir.Node) -> FilterNodes | None:
    """Return the dynamic filter that reads this pooling, if there is one. Call `split_products` first."""
    for reshape in (node for node in pooling.outputs[0].consumers() if node.op_type == "Reshape"):
        chain = [reshape]
        for operator in ("MatMul", "LayerNormalization", "Relu") * 2:
            reader = sole_reader(chain[-1].outputs[0], operator)
            if reader is None:
                break
            chain.append(reader)
        products = [node for node in chain if node.op_type == "MatMul"]
        norms = [node for node in chain if node.op_type == "LayerNormalization"]
        if len(chain) == 7 and all(map(_dynamic_product, products)):
            bins, samples = (pooling.attributes[name].as_int() for name in ("bins", "samples"))
            return FilterNodes(products, norms, chain[-1].outputs[0], bins**2, samples**2)
    return None


def _pooling_scan(rois: ir.Value) -> ir.Node | None:
    """Return the Scan of the fixed pooling that computes these RoIs, if it can move into the filter's Scan.

    It can if only the filter reads the RoIs, and only reshapes and slices lie between them. RiRoIAlign, which
    rotates the channels after pooling, does not qualify.
    """
    while sole_reader(rois, "Reshape", "Slice", "MatMul"):
        node = rois.producer()
        if node is None or node.op_type not in ("Scan", "Reshape", "Slice"):
            return None
        if node.op_type == "Scan":
            return node if len(node.inputs) == 2 else None  # adaptive pooling's Scan has more inputs
        rois = inputs_of(node)[0]
    return None


def scan_filter(model: ir.Model, nodes: FilterNodes, table: ir.Value) -> None:
    """Replace a filter by one Scan that also pools and adds the dynamic weights' bias. The pooling must be inlined.

    If the Gemm added the bias, that would cost one more pass over the head's largest tensor.
    """
    rois = inputs_of(nodes.products[0])[0]
    dynamic, width = (array_of(inputs_of(norm)[1]).size for norm in nodes.norms)
    taps = 4 * nodes.samples
    pooling_scan = _pooling_scan(rois)
    if pooling_scan:
        inputs = {"table": table, "rows": inputs_of(pooling_scan)[0], "weights": inputs_of(pooling_scan)[1]}
        shapes = {"rows": [nodes.bins, taps], "weights": [nodes.bins, 1, taps]}
        chunking = [_DROP_PADDING.format(name=name, length=nodes.bins * taps) for name in shapes]
        chunking += [
            _RESHAPE_TO_CHUNKS.format(name=name, source=f"{name}_cut", shape=shape) for name, shape in shapes.items()
        ]
    else:
        inputs, shapes = {"rois": rois}, {"rois": [nodes.bins, width]}
        chunking = [_RESHAPE_TO_CHUNKS.format(name="rois", source="rois", shape=shapes["rois"])]
    matrices, biases = [], []
    for name, shape, product in zip(
        ("narrow", "widen"), ([width, dynamic], [dynamic, width]), nodes.products, strict=True
    ):
        gemm = _dynamic_product(product)
        assert gemm is not None
        matrices.append(add_gemm_without_bias(model.graph, gemm))
        biases.append(inputs_of(gemm)[2])
        shapes[name] = shape
        chunking.append(_RESHAPE_TO_CHUNKS.format(name=name, source=name, shape=shape))

    names = ["narrow_gain", "narrow_offset", "wide_gain", "wide_offset"]
    constants = [value for norm in nodes.norms for value in inputs_of(norm)[1:]]
    replaced, result_shape = nodes.result, [-1, nodes.bins, width]
    finish = "turn_filtered = Relu(wide_normed)"
    # In an INT8 graph, the quantiser after the filter also moves into the Scan.
    flattening = sole_reader(nodes.result, "Reshape")
    quantiser = flattening and sole_reader(flattening.outputs[0], "QuantizeLinear")
    if quantiser:
        replaced, result_shape = quantiser.outputs[0], [-1, nodes.bins * width]
        finish = "positive = Relu(wide_normed) turn_filtered = QuantizeLinear(positive, scale, zero_point)"
        names += ["scale", "zero_point"]
        constants += inputs_of(quantiser)[1:]

    largest_chunk = boxes_per_chunk(nodes.bins * max(taps, 16) * width)
    text = _FILTER.format(
        inputs=", ".join(inputs),
        norms=", ".join(names),
        sizes=list(range(1, largest_chunk + 1)),
        chunking="".join(chunking),
        width=width,
        dynamic=dynamic,
        bins=nodes.bins,
        scanned_count=len(shapes),
        turn_inputs=", ".join(f"turn_{name}" for name in shapes),
        scanned=", ".join(f"{name}_dealt" for name in shapes),
        pooling=_POOL if pooling_scan else "",
        epsilons=[norm.attributes.get_float("epsilon", 1e-5) for norm in nodes.norms],
        finish=finish,
    )
    name = name_of(replaced)
    chunks = add_function_call(model, text, [*inputs.values(), *matrices, *biases, *constants], f"{name}.turns")
    reshape = "(by_turn, shape) => (by_box) { by_box = Reshape(by_turn, shape) }"
    replaced.replace_all_uses_with(
        add_function_call(model, reshape, [chunks, np.array(result_shape, np.int64)], f"{name}.scanned")
    )


_ATTEND = """({inputs}) => (attended) {{
    # Divide the queries into equal chunks, and pad the last chunk with the last query.
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    most = Constant<value_int = {most}>()
    counts = Shape<start = 2, end = 3>(values)
    count = Squeeze(counts)
    {equal_chunks}
    by_turn = Scan<num_scan_inputs = 1, body = attend (chosen) => (turn_attended) {{
        {lines}
        shares = Softmax<axis = -1>({logits})
        turn_attended = MatMul(shares, values)
    }}>(filled)
    by_head = Transpose<perm = [1, 2, 0, 3, 4]>(by_turn)
    leading = Shape<end = 2>(values)
    rest = Constant<value_ints = [-1]>()
    channels = Shape<start = 3>(values)
    shape = Concat<axis = 0>(leading, rest, channels)
    joined = Reshape(by_head, shape)
    start = Constant<value_ints = [0]>()
    axis = Constant<value_ints = [2]>()
    attended = Slice(joined, start, counts, axis)
}}"""


class _LogitWriter:
    """Writes, in ONNX's text form, the nodes that compute one chunk of rows of the attention logits (n, n).

    Each (n, n) tensor begins as the product or the difference of a column of queries and a row of keys. Every node
    after that is elementwise, so it is enough to gather the chunk's queries from the column.
    """

    def __init__(self, values: ir.Value) -> None:
        self.inputs = {values: "values"}  # the name of each tensor that the lines read from outside
        self.lines: list[str] = []
        self._names: dict[ir.Value, str] = {}

    def _input_name(self, value: ir.Value) -> str:
        return self.inputs.setdefault(value, f"input{len(self.inputs)}")

    def write(self, value: ir.Value) -> str:
        """Write the lines that compute `value`, unless they are written already, and return its name in them."""
        node = value.producer()
        if node is None or node.op_type == "Constant":
            return self._input_name(value)
        if value in self._names:
            return self._names[value]
        if node.op_type in ("MatMul", "Sub"):
            column, row = map(self._input_name, inputs_of(node))
            name = f"square{len(self._names)}"
            self.lines.append(f"{name}_column = Gather<axis = 2>({column}, chosen)")
            operands = [f"{name}_column", row]
        else:
            operands = ['""' if operand is None else self.write(operand) for operand in node.inputs]
            name = f"square{len(self._names)}"
        self.lines.append(f"{name} = {node.op_type}({', '.join(operands)})")
        self._names[value] = name
        return name


def _can_chunk(value: ir.Value) -> bool:
    """Return whether `_LogitWriter` can write the nodes that compute this tensor."""
    node = value.producer()
    if node is None or node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(value)
        return tensor is not None and tensor.size == 1
    if node.op_type in ("MatMul", "Sub"):
        return not any(side.is_initializer() for side in inputs_of(node))
    return node.op_type in ("Add", "Mul", "Neg", "Clip") and all(map(_can_chunk, inputs_of(node)))


def scan_attention(model: ir.Model) -> None:
    """Run attention on a chunk of queries at a time, so that memory grows with the boxes and not with their square."""
    for softmax in [node for node in model.graph if node.op_type == "Softmax"]:
        mixing = sole_reader(softmax.outputs[0], "MatMul")
        if mixing is None or not _can_chunk(inputs_of(softmax)[0]):
            continue
        writer = _LogitWriter(values=inputs_of(mixing)[1])
        logits = writer.write(inputs_of(softmax)[0])
        text = _ATTEND.format(
            inputs=", ".join(writer.inputs.values()),
            most=_MAX_QUERIES_PER_CHUNK,
            equal_chunks=EQUAL_CHUNKS,
            lines="\n".join(writer.lines),
            logits=logits,
        )
        attended = mixing.outputs[0]
        attended.replace_all_uses_with(
            add_function_call(model, text, list(writer.inputs), f"{name_of(attended)}.scanned")
        )
