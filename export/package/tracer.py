"""Arrays that record their operations as ONNX nodes, so that the formulas in `geometry` can be traced.

A `Tracer` takes the place of the `numpy` module, and has the few functions that those formulas call. Every shape
is static.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ...engine.graphs.editing import add_weight

Dims = tuple[int, ...]
Operand: TypeAlias = "Traced | np.ndarray | np.generic | float"


class Tracer:
    """Appends nodes to a graph. A Python number is taken as float32."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._constants: dict[tuple[str, Dims, bytes], Traced] = {}
        self._nodes = 0

    def asarray(self, operand: Operand) -> "Traced":
        """Return a traced array as it is, and anything else as a constant. Equal constants are stored once."""
        if isinstance(operand, Traced):
            return operand
        array = np.asarray(operand, None if isinstance(operand, np.ndarray | np.generic) else np.float32)
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            weight = add_weight(self.graph, f"constant{len(self._constants)}", array)
            self._constants[key] = Traced(self, weight, array.shape)
        return self._constants[key]

    def node(
        self, operator: str, operands: Sequence[Operand], *shapes: Dims, **attributes: int | Dims
    ) -> list["Traced"]:
        """Append a node that has one output for each of `shapes`."""
        self._nodes += 1
        name = f"{operator}{self._nodes}"
        outputs = [ir.Value(name=f"{name}.{index}") for index in range(len(shapes))]
        inputs = [self.asarray(operand).value for operand in operands]
        self.graph.append(ir.node(operator, inputs, attributes, outputs=outputs, name=name))
        return [Traced(self, output, shape) for output, shape in zip(outputs, shapes, strict=True)]

    def elementwise(self, operator: str, *operands: Operand, **attributes: int) -> "Traced":
        shape = np.broadcast_shapes(*(self.asarray(operand).shape for operand in operands))
        return self.node(operator, operands, shape, **attributes)[0]

    def cos(self, x: "Traced") -> "Traced":
        return self.elementwise("Cos", x)

    def sin(self, x: "Traced") -> "Traced":
        return self.elementwise("Sin", x)

    def floor(self, x: "Traced") -> "Traced":
        return self.elementwise("Floor", x)

    def minimum(self, a: Operand, b: Operand) -> "Traced":
        return self.elementwise("Min", a, b)

    def maximum(self, a: Operand, b: Operand) -> "Traced":
        return self.elementwise("Max", a, b)

    def equal(self, a: Operand, b: Operand) -> "Traced":
        return self.elementwise("Equal", a, b)

    def where(self, condition: Operand, a: Operand, b: Operand) -> "Traced":
        return self.elementwise("Where", condition, a, b)

    def clip(self, x: "Traced", low: Operand, high: "Operand | None") -> "Traced":
        raised = self.maximum(x, low)
        return raised if high is None else self.minimum(raised, high)

    def broadcast_to(self, x: Operand, shape: Dims) -> "Traced":
        return self.node("Expand", [x, np.array(shape, np.int64)], shape)[0]

    def concatenate(self, parts: Sequence["Traced"], axis: int) -> "Traced":
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self.node("Concat", parts, tuple(shape), axis=axis)[0]

    def stack(self, parts: Sequence["Traced"], axis: int) -> "Traced":
        shape = list(parts[0].shape)
        shape.insert(axis % (len(shape) + 1), 1)
        return self.concatenate([part.reshape(*shape) for part in parts], axis)

    def take(self, x: "Traced", indices: Operand, axis: int) -> "Traced":
        axis, indices = axis % len(x.shape), self.asarray(indices)
        return self.node("Gather", [x, indices], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), axis=axis)[0]

    def roll(self, x: "Traced", shift: int, axis: int) -> "Traced":
        return self.take(x, np.roll(np.arange(x.shape[axis], dtype=np.int64), shift), axis)

    def pad(self, x: "Traced", shape: Dims) -> "Traced":
        """Append zeros along each axis, up to `shape`."""
        before, after = np.zeros(len(shape)), np.subtract(shape, x.shape)
        widths = np.concatenate([before, after]).astype(np.int64)
        return self.node("Pad", [x, widths], shape)[0] if widths.any() else x

    def top_k(self, x: "Traced", count: int) -> list["Traced"]:
        """Return the `count` largest values along the last axis, in descending order, and their indices."""
        shape = (*x.shape[:-1], count)
        return self.node("TopK", [x, np.array([count], np.int64)], shape, shape, axis=-1)


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor of the tracer's graph."""

    tracer: Tracer
    value: ir.Value
    shape: Dims

    def __add__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("Sub", self, other)

    def __rsub__(self, other: float) -> "Traced":
        return self.tracer.elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("Mul", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("Div", self, other)

    def __neg__(self) -> "Traced":
        return self.tracer.elementwise("Neg", self)

    def __abs__(self) -> "Traced":
        return self.tracer.elementwise("Abs", self)

    def __lt__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("Less", self, other)

    def __gt__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("Greater", self, other)

    def __ge__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("GreaterOrEqual", self, other)

    def __and__(self, other: Operand) -> "Traced":
        return self.tracer.elementwise("And", self, other)

    def __divmod__(self, divisor: int) -> tuple["Traced", "Traced"]:
        """Return the quotient and the remainder of integers that are not negative."""
        quotient = self / np.int64(divisor)
        return quotient, self - quotient * np.int64(divisor)

    def __getitem__(self, index: tuple[EllipsisType | int | slice | None, ...]) -> "Traced":
        """Index the last axes. The index must start with `...`, and go on with integers, slices and None."""
        assert index[0] is ...
        entries = [entry for entry in index[1:] if entry is not None]
        result = self
        for axis, entry in enumerate(entries, -len(entries)):
            if entry != slice(None):
                result = self.tracer.take(result, np.arange(self.shape[axis], dtype=np.int64)[entry], axis)
        return result.reshape(*np.broadcast_to(0, self.shape)[index].shape)

    def reshape(self, *shape: int) -> "Traced":
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape  # works out a -1
        if shape == self.shape:
            return self
        return self.tracer.node("Reshape", [self, np.array(shape, np.int64)], shape)[0]

    def transpose(self, *axes: int) -> "Traced":
        return self.tracer.node("Transpose", [self], tuple(self.shape[axis] for axis in axes), perm=axes)[0]

    def as_float(self) -> "Traced":
        return self.tracer.elementwise("Cast", self, to=int(ir.DataType.FLOAT))

    def _reduce(self, operator: str, axis: int) -> "Traced":
        shape = list(self.shape)
        del shape[axis]
        return self.tracer.node(operator, [self, np.array([axis], np.int64)], tuple(shape), keepdims=0)[0]

    def sum(self, axis: int) -> "Traced":
        return self._reduce("ReduceSum", axis)

    def max(self, axis: int) -> "Traced":
        return self._reduce("ReduceMax", axis)

    def min(self, axis: int) -> "Traced":
        return self._reduce("ReduceMin", axis)
