"""Keeps an image's feature maps in the one table that a CPU pools from, so that nothing has to copy them there."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..graphs.cpu import TABLE

Arrays: TypeAlias = Mapping[str, np.ndarray]
HostGraph: TypeAlias = Callable[[Arrays], dict[str, np.ndarray]]


class Table:
    """From the head's inputs, among which a feature map has the shape (batch, "height/8", "width/8", channels)."""

    def __init__(self, inputs: Mapping[str, Sequence[Any]]) -> None:
        strides = {
            name: int(shape[1].removeprefix("height/"))
            for name, shape in inputs.items()
            if len(shape) == 4 and str(shape[1]).startswith("height/")
        }
        self._strides = dict(sorted(strides.items(), key=lambda item: item[1]))
        self._channels: int = inputs[next(iter(strides))][3]

    def _empty_maps(self, batch: int, height: int, width: int) -> dict[str, np.ndarray]:
        shapes = [(batch, math.ceil(height / stride), math.ceil(width / stride)) for stride in self._strides.values()]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        parts = np.split(np.empty((ends[-1], self._channels), np.float32), ends[:-1])
        return {name: part.reshape(*shape, -1) for name, part, shape in zip(self._strides, parts, shapes, strict=True)}

    def _of(self, tensors: Arrays) -> np.ndarray:
        """The table that the maps lie in. Maps that another back end made are copied into a new one."""
        maps = [tensors[name] for name in self._strides]
        table = maps[0].base
        shape = (sum(cells.size for cells in maps) // self._channels, self._channels)
        if isinstance(table, np.ndarray) and table.shape == shape and all(cells.base is table for cells in maps):
            return table
        return np.concatenate([cells.reshape(-1, self._channels) for cells in maps])

    def writer(self, backbone: Callable[[Arrays, Arrays], dict[str, np.ndarray]]) -> HostGraph:
        """`backbone` takes its inputs, and the arrays to write its maps into."""
        return lambda tensors: backbone(tensors, self._empty_maps(*tensors["image"].shape[:3]))

    def reader(self, head: HostGraph) -> HostGraph:
        return lambda tensors: head({**tensors, TABLE: self._of(tensors)})
