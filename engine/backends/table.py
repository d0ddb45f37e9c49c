"""Lays out an image's feature maps in one table, which is what the CPU's form of RoIAlign reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from ..graphs.cpu import TABLE

Arrays: TypeAlias = Mapping[str, np.ndarray]
HostGraph: TypeAlias = Callable[[Arrays], dict[str, np.ndarray]]
"""A graph that takes and returns NumPy arrays by name."""
WritingGraph: TypeAlias = Callable[[Arrays, Arrays], dict[str, np.ndarray]]
"""A graph that takes its inputs, and the arrays to write some of its outputs into."""


class FeatureTable:
    """Has the backbone write its maps straight into one array (cells, channels), and gives that array to the head.

    `head_inputs` has the head's input shapes, where a feature map's is like (batch, "height/8", "width/8", channels).
    """

    def __init__(
        self, head_inputs: Mapping[str, Sequence[int | str | None]], backbone: WritingGraph, head: HostGraph
    ) -> None:
        self._backbone, self._head = backbone, head
        strides = {
            name: int(str(shape[1]).removeprefix("height/"))
            for name, shape in head_inputs.items()
            if len(shape) == 4 and str(shape[1]).startswith("height/")
        }
        self._strides = dict(sorted(strides.items(), key=lambda item: item[1]))
        first_map = next(iter(strides))
        self._channels = cast(int, head_inputs[first_map][3])

    def run_backbone(self, tensors: Arrays) -> dict[str, np.ndarray]:
        batch, height, width = tensors["image"].shape[:3]
        return self._backbone(tensors, self._empty_maps(batch, height, width))

    def run_head(self, tensors: Arrays) -> dict[str, np.ndarray]:
        return self._head({**tensors, TABLE: self._table_of(tensors)})

    def _empty_maps(self, batch: int, height: int, width: int) -> dict[str, np.ndarray]:
        """Allocate a table, and return each feature map as a view of it, the finest first."""
        shapes = [(batch, math.ceil(height / stride), math.ceil(width / stride)) for stride in self._strides.values()]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        parts = np.split(np.empty((ends[-1], self._channels), np.float32), ends[:-1])
        return {name: part.reshape(*shape, -1) for name, part, shape in zip(self._strides, parts, shapes, strict=True)}

    def _table_of(self, tensors: Arrays) -> np.ndarray:
        """Return the table that the maps are views of. Maps that another back end made are copied into a new one."""
        maps = [tensors[name] for name in self._strides]
        table = maps[0].base
        shape = (sum(level.size for level in maps) // self._channels, self._channels)
        if isinstance(table, np.ndarray) and table.shape == shape and all(level.base is table for level in maps):
            return table
        return np.concatenate([level.reshape(-1, self._channels) for level in maps])
