"""Winograd's F(4 x 4, 3 x 3) for a CPU: 36 products for 16 outputs, where a direct convolution takes 144.

A patch d of 6 x 6 cells and a filter g give the output tile A^T [(G g G^T) * (B^T d B)] A. Each transform is one
matrix product on flattened patches, and a Scan takes the patches in chunks, so that they stay in the cache.

In the templates, `of_patch` is B^T and `of_products` is A^T. `templates` explains `turn`, `turns` and `each`.
"""

import numpy as np
import onnx_ir as ir

from .editing import FLOAT, add_node, array_of, inputs_of, name_of, sole_reader
from .templates import EQUAL_CHUNKS, add_function_call

_MIN_CHANNELS = 128  # with fewer, the transforms and copies cost as much as is saved
_MAX_PATCHES_PER_CHUNK = 128
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # The sixth is infinity. These round less than the usual 0, ±1 and ±2.

_CONVOLVE = """(cells, of_patch, filters, of_products, bias) => (result) {
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    three = Constant<value_int = 3>()
    four = Constant<value_int = 4>()
    five = Constant<value_int = 5>()
    sixteen = Constant<value_int = 16>()
    most = Constant<value_int = PATCHES>()
    last_axis = Constant<value_ints = [-1]>()
    last_axes = Constant<value_ints = [-2, -1]>()
    flat = Constant<value_ints = [-1]>()

    # Pad the map to whole tiles with a margin of one, and see it as a table of cells. Its size is read after that,
    # since ONNX Runtime would convert the map's layout a second time just to read its shape.
    # The margins are a tensor, as ONNX Runtime 1.23 does not take `value_ints` for the pads of a Pad in a function.
    margins = Constant<value = int64[8] {0, 1, 1, 0, 0, 4, 4, 0}>()
    padded = Pad(cells, margins)
    table = Flatten<axis = 3>(padded)
    shape = Shape(padded)
    batch = Gather(shape, zero)
    padded_height = Gather(shape, one)
    padded_width = Gather(shape, two)
    height = Sub(padded_height, five)
    width = Sub(padded_width, five)
    spare_height = Add(height, three)
    spare_width = Add(width, three)
    down = Div(spare_height, four)
    across = Div(spare_width, four)

    # Compute the table row of each patch's top left cell, (batch, down, across).
    image = Range(zero, batch, one)
    images = Unsqueeze(image, last_axes)
    top = Range(zero, height, four)
    tops = Unsqueeze(top, last_axis)
    lefts = Range(zero, width, four)
    image_tops = Mul(images, padded_height)
    patch_tops = Add(image_tops, tops)
    patch_starts = Mul(patch_tops, padded_width)
    corners = Add(patch_starts, lefts)
    corner = Reshape(corners, flat)

    # Divide the patches into equal chunks, padded with the last patch. `rows` is (turns, 36, each).
    count = Size(corner)
    EQUAL_CHUNKS
    turn_patches = Unsqueeze(filled, second_axis)
    dealt_corners = Gather(corner, turn_patches)
    cell_down = Constant<value = int64[36, 1] {CELL_DOWN}>()
    cell_across = Constant<value = int64[36, 1] {CELL_ACROSS}>()
    cell_starts = Mul(cell_down, padded_width)
    cell_offsets = Add(cell_starts, cell_across)
    rows = Add(dealt_corners, cell_offsets)

    by_cell = Constant<value_ints = [36, -1, INPUTS]>()
    by_output = Constant<value_ints = [-1, OUTPUTS]>()
    TILES

    # Compute each output cell's row in the tiles, which are laid out as (turns, 16, each).
    row = Range(zero, height, one)
    y = Unsqueeze(row, last_axis)
    x = Range(zero, width, one)
    tile_y = Div(y, four)
    tile_x = Div(x, four)
    image_tiles = Mul(images, down)
    tile_row = Add(image_tiles, tile_y)
    row_tiles = Mul(tile_row, across)
    tile = Add(row_tiles, tile_x)
    inner_y = Mod(y, four)
    inner_x = Mod(x, four)
    inner_start = Mul(inner_y, four)
    inner = Add(inner_start, inner_x)
    tile_turn = Div(tile, each)
    tile_place = Mod(tile, each)
    turn_planes = Mul(tile_turn, sixteen)
    plane = Add(turn_planes, inner)
    plane_start = Mul(plane, each)
    places = Add(plane_start, tile_place)
    outputs = Reshape(tiles, by_output)
    result = Gather(outputs, places)
}"""

_CHUNK = """
    patches = Gather(table, turn_rows)
    flat_patches = Flatten(patches)
    flat_spectra = MatMul(of_patch, flat_patches)
    spectra = Reshape(flat_spectra, by_cell)
    products = MatMul(spectra, filters)
    flat_products = Flatten(products)
    flat_tiles = MatMul(of_products, flat_products)
    sums = Reshape(flat_tiles, by_output)
    FINISH
"""
_SCANNED = f"tiles = Scan<num_scan_inputs = 1, body = convolve (turn_rows) => (turn_tiles) {{{_CHUNK}}}>(rows)"
_AT_ONCE = f"turn_rows = Flatten<axis = 2>(rows) {_CHUNK} tiles = Identity(turn_tiles)"

# OpenVINO keeps a convolution's result channels-last, and sees that this transposition is free only in three axes.
_CELLS_IN_THREE_AXES = """(planes) => (cells) {
    three_axes = Constant<value_ints = [0, 0, -1]>()
    flat_planes = Reshape(planes, three_axes)
    flat_cells = Transpose<perm = [0, 2, 1]>(flat_planes)
    planes_shape = Shape(planes)
    order = Constant<value_ints = [0, 2, 3, 1]>()
    shape = Gather(planes_shape, order)
    cells = Reshape(flat_cells, shape)
}"""


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Toom-Cook matrices B^T (36, 36), G (36, 9) and A^T (16, 36), each for both axes at once."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    b_t, g, a_t = np.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(4).T
    return np.kron(b_t, b_t), np.kron(g, g), np.kron(a_t, a_t)


def _benefits(node: ir.Node) -> bool:
    """Return whether this is a plain, wide 3 x 3 convolution with FP32 weights that keeps its map's size."""
    if node.op_type != "Conv" or not all(value.is_initializer() for value in inputs_of(node)[1:]):
        return False
    filters, attributes = array_of(inputs_of(node)[1]), node.attributes
    steps = {*attributes.get_ints("strides", ()), *attributes.get_ints("dilations", ())}
    plain = steps <= {1} and attributes.get_int("group", 1) == 1 and set(attributes.get_ints("pads", ())) == {1}
    return plain and filters.shape[2:] == (3, 3) and min(filters.shape[:2]) >= _MIN_CHANNELS


def _transposed(graph: ir.Graph, value: ir.Value, order: list[int], name: str) -> ir.Value:
    return add_node(graph, "Transpose", [value], name, perm=order)


def use_winograd(model: ir.Model, scanned: bool = True) -> None:
    """Rewrite the convolutions that benefit, in a model from `editing.load`. Sort the graph afterwards.

    With `scanned=False` there is no Scan, and all patches are one chunk. That suits OpenVINO, whose loops are slow.
    """
    graph = model.graph
    b_t, g, a_t = (matrix.astype(np.float32) for matrix in _transforms())
    for conv in list(filter(_benefits, graph)):
        planes, weight, *biases = inputs_of(conv)
        outputs, inputs = array_of(weight).shape[:2]
        filters = (g @ array_of(weight).transpose(2, 3, 1, 0).reshape(9, -1)).reshape(36, inputs, outputs)
        bias = biases[0] if biases else np.zeros(outputs, np.float32)
        relu = sole_reader(conv.outputs[0], "Relu") if len(conv.outputs[0].uses()) == 1 else None
        replaced = (relu or conv).outputs[0]
        fields = {
            "EQUAL_CHUNKS": EQUAL_CHUNKS,
            "TILES": _SCANNED if scanned else _AT_ONCE,
            "PATCHES": _MAX_PATCHES_PER_CHUNK if scanned else np.iinfo(np.int32).max,
            "INPUTS": inputs,
            "OUTPUTS": outputs,
            "CELL_DOWN": ", ".join(str(cell // 6) for cell in range(36)),
            "CELL_ACROSS": ", ".join(str(cell % 6) for cell in range(36)),
            "FINISH": "biased = Add(sums, bias) turn_tiles = Relu(biased)" if relu else "turn_tiles = Add(sums, bias)",
        }
        text = _CONVOLVE
        for field, value in fields.items():
            text = text.replace(field, str(value))
        name = name_of(replaced)
        if scanned:
            cells = _transposed(graph, planes, [0, 2, 3, 1], f"{name}.cells")
        else:
            cells = add_function_call(model, _CELLS_IN_THREE_AXES, [planes], f"{name}.cells")
        convolved = add_function_call(model, text, [cells, b_t, filters, a_t, bias], f"{name}.winograd")
        replaced.name = f"{name}.direct"
        result = _transposed(graph, convolved, [0, 3, 1, 2], name)
        result.type, result.shape = ir.TensorType(FLOAT), replaced.shape
        replaced.replace_all_uses_with(result, replace_graph_outputs=True)
