"""Runs the head's largest tensors through a CPU's cache a few boxes at a time, by a Scan."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .editing import add_node, array_of, inputs_of, name_of
from .templates import EQUAL_TURNS, call, sole_reader

_MOST_BOXES = 16  # in one turn of filtering
_CACHED_VALUES = 1 << 20
_MOST_QUERIES = 128  # in one turn of attention

_FILTER = """({inputs}, narrow, widen, narrow_bias, widen_bias, {norms}) => (filtered) {{
    # A turn takes as many boxes as divide their number, so that nothing has to be padded or cut.
    count = Shape<end = 1>(narrow)
    sizes = Constant<value_ints = {sizes}>()
    zero = Constant<value_ints = [0]>()
    left = Mod(count, sizes)
    divides = Equal(left, zero)
    divisors = Where(divides, sizes, zero)
    each = ReduceMax(divisors)
    turns = Div(count, each)
    {dealing}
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

_DEAL = """
    {name}_box = Constant<value_ints = {shape}>()
    {name}_dealt_shape = Concat<axis = 0>(turns, each, {name}_box)
    {name}_dealt = Reshape({source}, {name}_dealt_shape)"""

# Pooling's own Scan fills up its last turn, so its taps are cut to the boxes' number first.
_CUT = """
    {name}_by_box = Constant<value_ints = [-1, {length}]>()
    {name}_filled = Reshape({name}, {name}_by_box)
    {name}_cut = Slice({name}_filled, zero, count)"""

_POOL = """cells = Gather(table, turn_rows)
        pooled = MatMul(turn_weights, cells)
        turn_rois = Reshape(pooled, rois_shape)"""


@dataclass
class Filter:
    """One stage's two per-box products, each with its norm and ReLU."""

    products: list[ir.Node]
    norms: list[ir.Node]
    result: ir.Value
    bins: int
    samples: int


def _producer(value: ir.Value, *operators: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in operators else None


def _dynamic_product(product: ir.Node) -> ir.Node | None:
    """The Gemm with a bias that makes this product's matrices, and nothing else."""
    reshape = _producer(inputs_of(product)[1], "Reshape")
    gemm = reshape and _producer(inputs_of(reshape)[0], "Gemm")
    return gemm if gemm and len(inputs_of(gemm)) == 3 and sole_reader(gemm.outputs[0], "Reshape") else None


def filter_after(pooling: ir.Node) -> Filter | None:
    """The filter that reads this pooling, in a graph whose dynamic weights' product is split."""
    for reshape in (node for node in pooling.outputs[0].consumers() if node.op_type == "Reshape"):
        chain = [reshape]
        for operator in ("MatMul", "LayerNormalization", "Relu") * 2:
            reader = sole_reader(chain[-1].outputs[0], operator)
            if reader is None:
                break
            chain.append(reader)
        if len(chain) == 7 and all(map(_dynamic_product, chain[1::3])):
            bins, samples = (pooling.attributes[name].as_int() for name in ("bins", "samples"))
            return Filter(chain[1::3], chain[2::3], chain[-1].outputs[0], bins**2, samples**2)
    return None


def _gathering(rois: ir.Value) -> ir.Node | None:
    """The Scan of fixed pooling that makes these RoIs, if only the filter reads them and nothing turns them."""
    while (node := rois.producer()) is not None and sole_reader(rois, "Reshape", "Slice", "MatMul"):
        if node.op_type == "Scan":
            return node if len(node.inputs) == 2 else None
        if node.op_type not in ("Reshape", "Slice"):
            break
        rois = inputs_of(node)[0]
    return None


def scan_filter(model: ir.Model, found: Filter, table: ir.Value) -> None:
    """Put a filter in one Scan with its pooling, which must be inlined, and with the dynamic weights' bias.

    In its Gemm the bias would cost a pass over the head's largest tensor.
    """
    rois = inputs_of(found.products[0])[0]
    dynamic, width = (array_of(inputs_of(norm)[1]).size for norm in found.norms)
    taps = 4 * found.samples
    gathering = _gathering(rois)
    if gathering:
        inputs = {"table": table, "rows": inputs_of(gathering)[0], "weights": inputs_of(gathering)[1]}
        shapes = {"rows": [found.bins, taps], "weights": [found.bins, 1, taps]}
        dealing = [_CUT.format(name=name, length=found.bins * taps) for name in shapes]
        dealing += [_DEAL.format(name=name, source=f"{name}_cut", shape=shape) for name, shape in shapes.items()]
    else:
        inputs, shapes = {"rois": rois}, {"rois": [found.bins, width]}
        dealing = [_DEAL.format(name="rois", source="rois", shape=shapes["rois"])]
    matrices, biases = [], []
    for name, shape, product in zip(
        ("narrow", "widen"), ([width, dynamic], [dynamic, width]), found.products, strict=True
    ):
        gemm = _dynamic_product(product)
        assert gemm is not None
        features, weight, bias = inputs_of(gemm)
        attributes = {key: attribute.value for key, attribute in gemm.attributes.items()}
        unbiased = f"{name_of(gemm.outputs[0])}.unbiased"
        matrices.append(add_node(model.graph, "Gemm", [features, weight], unbiased, **attributes))
        biases.append(bias)
        shapes[name] = shape
        dealing.append(_DEAL.format(name=name, source=name, shape=shape))

    names = ["narrow_gain", "narrow_offset", "wide_gain", "wide_offset"]
    constants = [value for norm in found.norms for value in inputs_of(norm)[1:]]
    replaced, finish, row = found.result, "turn_filtered = Relu(wide_normed)", [-1, found.bins, width]
    flattening = sole_reader(found.result, "Reshape")
    quantiser = flattening and sole_reader(flattening.outputs[0], "QuantizeLinear")
    if quantiser:
        replaced, row = quantiser.outputs[0], [-1, found.bins * width]
        finish = "positive = Relu(wide_normed) turn_filtered = QuantizeLinear(positive, scale, zero_point)"
        names += ["scale", "zero_point"]
        constants += inputs_of(quantiser)[1:]

    most = max(1, min(_MOST_BOXES, _CACHED_VALUES // (found.bins * max(taps, 16) * width)))
    text = _FILTER.format(
        inputs=", ".join(inputs),
        norms=", ".join(names),
        sizes=list(range(1, most + 1)),
        dealing="".join(dealing),
        width=width,
        dynamic=dynamic,
        bins=found.bins,
        scanned_count=len(shapes),
        turn_inputs=", ".join(f"turn_{name}" for name in shapes),
        scanned=", ".join(f"{name}_dealt" for name in shapes),
        pooling=_POOL if gathering else "",
        epsilons=[norm.attributes.get_float("epsilon", 1e-5) for norm in found.norms],
        finish=finish,
    )
    name = name_of(replaced)
    by_turn = call(model, text, [*inputs.values(), *matrices, *biases, *constants], f"{name}.turns")
    reshape = "(by_turn, shape) => (by_box) { by_box = Reshape(by_turn, shape) }"
    replaced.replace_all_uses_with(call(model, reshape, [by_turn, np.array(row, np.int64)], f"{name}.scanned"))


_ATTEND = """({inputs}) => (attended) {{
    # Deal the queries into equal turns, and fill up the last turn with the last query.
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    most = Constant<value_int = {most}>()
    counts = Shape<start = 2, end = 3>(values)
    count = Squeeze(counts)
    {equal_turns}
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


def _logit_lines(value: ir.Value, inputs: dict[ir.Value, str], lines: dict[ir.Value, tuple[str, str]]) -> str:
    """Write the nodes that make one turn's rows of an (n, n) tensor into `lines`, and return its name there.

    Such a tensor begins as the product or the difference of a column of queries and a row of keys. All that follows
    works element by element. What the nodes read from outside is named in `inputs`.
    """
    node = value.producer()
    if node is None or node.op_type == "Constant":
        return inputs.setdefault(value, f"input{len(inputs)}")
    if value not in lines:
        if node.op_type in ("MatMul", "Sub"):
            column, row = (inputs.setdefault(side, f"input{len(inputs)}") for side in inputs_of(node))
            name = f"square{len(lines)}"
            line = f"{name}_column = Gather<axis = 2>({column}, chosen) {name} = {node.op_type}({name}_column, {row})"
        else:
            read = ['""' if side is None else _logit_lines(side, inputs, lines) for side in node.inputs]
            name = f"square{len(lines)}"
            line = f"{name} = {node.op_type}({', '.join(read)})"
        lines[value] = name, line
    return lines[value][0]


def _is_square(value: ir.Value) -> bool:
    """Whether `_logit_lines` can write it."""
    node = value.producer()
    if node is None or node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(value)
        return tensor is not None and tensor.size == 1
    if node.op_type in ("MatMul", "Sub"):
        return not any(side.is_initializer() for side in inputs_of(node))
    return node.op_type in ("Add", "Mul", "Neg", "Clip") and all(map(_is_square, inputs_of(node)))


def scan_attention(model: ir.Model) -> None:
    """Attend with a few queries at a time, so that memory grows with the boxes, and not with their square."""
    for softmax in [node for node in model.graph if node.op_type == "Softmax"]:
        mixing = sole_reader(softmax.outputs[0], "MatMul")
        if mixing is None or not _is_square(inputs_of(softmax)[0]):
            continue
        inputs = {inputs_of(mixing)[1]: "values"}
        lines: dict[ir.Value, tuple[str, str]] = {}
        logits = _logit_lines(inputs_of(softmax)[0], inputs, lines)
        text = _ATTEND.format(
            inputs=", ".join(inputs.values()),
            most=_MOST_QUERIES,
            equal_turns=EQUAL_TURNS,
            lines="\n".join(line for _, line in lines.values()),
            logits=logits,
        )
        attended = mixing.outputs[0]
        attended.replace_all_uses_with(call(model, text, list(inputs), f"{name_of(attended)}.scanned"))
