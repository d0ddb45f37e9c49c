"""Each kernel's arguments, and the launches that run it. `arguments.h` documents every field.

Arguments are raw addresses, so TensorRT's buffers and PyTorch's tensors serve alike.
"""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_float, c_int, c_longlong, c_void_p
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

MAX_LEVELS = 6
MAX_CANDIDATES = 65536
MAX_SAMPLES = 256
"""The most samples per bin and axis in adaptive sampling. It bounds the time that a huge box can take."""

SOURCES = ("roi_align.cu", "filtered_roi_align.cu", "nms.cu", "resize.cu", "layers.cu")
_FIELD = 8  # the channels that are handled together: one 16-byte access of FP16, and one field of RiRoIAlign
_WARP = 32
_THREADS = 256  # in a usual block
_NMS_THREADS = 1024  # in the kernels of NMS that run as one block per image or step
_INT_MAX = 2**31 - 1


class Launch(NamedTuple):
    """One `cuLaunchKernel`: the `__global__` function's name, and the sizes of its grid and blocks."""

    function: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    """Declare ctypes fields of one type, from their names with spaces between them."""
    return [(name, kind) for name in names.split()]


class Kernel(ctypes.Structure):
    """The structure that a kernel takes as its only argument. Several launches in a row may share one."""

    source: ClassVar[str]  # the file in this folder that has the kernel

    def launches(self) -> list[Launch]:
        """Return the launches to enqueue, in order. Raise ValueError if the kernel does not support the arguments."""
        raise NotImplementedError

    def _require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__}: {rule}")


@dataclass(frozen=True)
class PoolSpec:
    """The settings of multi-level RoIAlign."""

    strides: tuple[int, ...] = (4, 8, 16, 32)
    bins: int = 7  # per axis
    samples: int = 2  # per bin and axis; 0 is adaptive, about one per cell
    finest: float = 56.0  # a box leaves the first level when sqrt(w * h) reaches twice this
    orientations: int = 1  # 8 is RiRoIAlign, for channels that come in fields of 8 rotations


class Level(ctypes.Structure):
    """One feature map of the pyramid."""

    _fields_ = (("data", c_void_p), *_fields(c_int, "height width"), ("stride", c_float))


class RoiAlign(Kernel):
    """Pools rotated boxes from every level of the pyramid in one launch."""

    source = "roi_align.cu"
    _fields_ = (
        ("levels", Level * MAX_LEVELS),
        *_fields(c_void_p, "boxes output"),
        *_fields(c_int, "level_count batch boxes_per_image channels bins samples half orientations"),
        ("finest", c_float),
    )

    @classmethod
    def of(
        cls, spec: PoolSpec, maps: Sequence[tuple[int, Sequence[int]]], boxes: int, count: int, output: int, half: bool
    ) -> "RoiAlign":
        """Fill in the arguments for `count` boxes per image.

        `maps` holds each level's address and its shape (batch, h, w, c). `boxes` and `output` are addresses too.
        `half` says that the maps and the output are FP16.
        """
        batch, _, _, channels = maps[0][1]
        kernel = cls(boxes=boxes, output=output, level_count=len(maps), batch=batch, boxes_per_image=count, half=half)
        kernel.channels, kernel.bins, kernel.samples = channels, spec.bins, spec.samples
        kernel.orientations, kernel.finest = spec.orientations, spec.finest
        for index, ((address, shape), stride) in enumerate(zip(maps, spec.strides, strict=True)):
            kernel.levels[index] = Level(address, shape[1], shape[2], stride)
        return kernel

    def launches(self) -> list[Launch]:
        self._require(1 <= self.bins <= 64, "bins must be 1 to 64")
        levels = self.levels[: self.level_count]
        aligned = self.output % 16 == 0 and all(level.data % 16 == 0 for level in levels)
        by_fields = aligned and self.channels % _FIELD == 0
        self._require(self.orientations == 1 or by_fields, "RiRoIAlign needs a multiple of 8 channels, 16-byte aligned")
        self._require(levels[0].height * levels[0].width * self.channels <= _INT_MAX, "a level is too large")
        # Each thread sums one item: a field of one bin, or else one channel of it.
        items = self.bins**2 * self.channels // (_FIELD if by_fields else 1)
        blocks = _divide_up(items, _THREADS)
        threads = _WARP * _divide_up(items, _WARP * blocks)
        function = "diffdet_roi_align_half" if self.half else "diffdet_roi_align_float"
        if by_fields:
            function += "_fields"
        return [Launch(function, (self.batch * self.boxes_per_image, blocks, 1), (threads, 1, 1))]


class FilteredRoiAlign(Kernel):
    """The fused kernel: RoIAlign, and then the two per-box matrix products of the instance interaction."""

    source = "filtered_roi_align.cu"
    _fields_ = (("pooling", RoiAlign), *_fields(c_void_p, "narrow widen parameters"), *_fields(c_int, "dynamic pitch"))

    @staticmethod
    def supports(bins: int, channels: int, dynamic: int) -> bool:
        """Return whether a stage of this size is made of whole 16 x 16 tiles, and fits the kernel's shared memory."""
        return bins <= 8 and channels <= 256 and dynamic <= 64 and channels % 16 == 0 and dynamic % 16 == 0

    def launches(self) -> list[Launch]:
        pooling = self.pooling
        (plain,) = pooling.launches()
        self._require(plain.function.endswith("half_fields"), "it needs FP16 maps at 16-byte addresses")
        self._require(self.supports(pooling.bins, pooling.channels, self.dynamic), "the stage's size is not supported")
        aligned = all(address % 16 == 0 for address in (self.narrow, self.widen, self.parameters))
        self._require(aligned and self.pitch % _FIELD == 0, "the matrices and the parameters need 16-byte addresses")
        return [Launch("diffdet_filtered_roi_align", (plain.grid[0], 1, 1), (_THREADS, 1, 1))]


class Nms(Kernel):
    """Selects each step's best (box, class) pairs, sorts them, and runs rotated NMS within each class."""

    source = "nms.cu"
    _fields_ = (
        *_fields(c_void_p, "boxes scores detections keys masks"),
        *_fields(c_int, "steps batch boxes_per_step classes"),
        ("threshold", c_float),
    )

    @staticmethod
    def workspace_bytes(batch: int, candidates: int) -> int:
        """Return the size of the workspace: for each candidate an 8-byte key, and a bit for every candidate."""
        return batch * candidates * (8 + 4 * _divide_up(candidates, _WARP))

    def use_workspace(self, address: int) -> None:
        """Point `keys` and `masks` into `workspace_bytes` of memory at `address`. Set the counts first."""
        self.keys = address
        self.masks = address + 8 * self.batch * self.steps * self.boxes_per_step

    def launches(self) -> list[Launch]:
        candidates = self.steps * self.boxes_per_step
        self._require(1 <= candidates <= MAX_CANDIDATES, f"steps times boxes must be 1 to {MAX_CANDIDATES}")
        self._require(candidates * self.classes <= _INT_MAX - _NMS_THREADS, "there are too many (box, class) pairs")
        warps = _THREADS // _WARP
        groups, words = _divide_up(candidates, warps), _divide_up(candidates, _WARP)
        return [
            Launch("diffdet_nms_select", (self.steps, self.batch, 1), (_NMS_THREADS, 1, 1)),
            Launch("diffdet_nms_sort", (groups, self.batch, 1), (_WARP, warps, 1)),
            Launch("diffdet_nms_compare", (groups, words, self.batch), (_WARP, warps, 1)),
            Launch("diffdet_nms_sweep", (self.batch, 1, 1), (_NMS_THREADS, 1, 1)),
        ]


class Resize(Kernel):
    """Resizes an 8-bit image into the top left of an RGB canvas, exactly as OpenCV or Pillow would."""

    source = "resize.cu"
    _fields_ = (
        *_fields(c_void_p, "image canvas table"),
        ("pitch", c_longlong),
        *_fields(c_int, "source_height source_width height width canvas_height canvas_width"),
        *_fields(c_int, "pixel_bytes bgr antialias taps"),
    )

    def set_sizes(self, source: Sequence[int], scaled: Sequence[int], canvas: Sequence[int], antialias: bool) -> None:
        """Set the sizes, each as (height, width). Afterwards, point `table` at `table_bytes` of memory."""
        self.source_height, self.source_width = source
        self.height, self.width = scaled
        self.canvas_height, self.canvas_width = canvas
        self.antialias = antialias
        shrinkage = max(source[0] / scaled[0], source[1] / scaled[1])
        self.taps = 2 * math.ceil(shrinkage) + 1 if antialias else 2

    @property
    def table_bytes(self) -> int:
        """The size of the workspace that holds each column's and each row's filter weights."""
        return 4 * (self.width + self.height) * (2 + self.taps)

    def launches(self) -> list[Launch]:
        self._require(self.width <= self.canvas_width and self.height <= self.canvas_height, "the canvas is too small")
        block = (_THREADS, 1, 1)
        pixels = Launch("diffdet_resize", (_divide_up(self.canvas_width, _THREADS), self.canvas_height, 1), block)
        if (self.height, self.width) == (self.source_height, self.source_width):
            return [pixels]
        return [Launch("diffdet_resize_table", (_divide_up(self.width + self.height, _THREADS), 1, 1), block), pixels]


class Norm(Kernel):
    """LayerNorm of the input plus an optional residual, with an optional ReLU, in FP16."""

    source = "layers.cu"
    _fields_ = (*_fields(c_void_p, "input residual scale shift output"), *_fields(c_int, "rows width relu"))

    def launches(self) -> list[Launch]:
        fits_a_warp = self.width % _FIELD == 0 and self.width <= _WARP * _FIELD
        self._require(fits_a_warp, "the width must be a multiple of 8, up to 256")
        return [Launch("diffdet_norm", (_divide_up(self.rows, _THREADS // _WARP), 1, 1), (_THREADS, 1, 1))]


def _over_map(function: str, items: int, rows: int, batch: int) -> list[Launch]:
    """Return a launch with one thread for every 16 bytes of an output map. Each row has `items` of those."""
    return [Launch(function, (_divide_up(items, _THREADS), rows, batch), (_THREADS, 1, 1))]


class Merge(Kernel):
    """Adds a bias and the upsampled coarser level to an FP16 map, in place, as the pyramid's top-down path does."""

    source = "layers.cu"
    _fields_ = (*_fields(c_void_p, "map bias coarser"), *_fields(c_int, "batch channels height width"))

    def launches(self) -> list[Launch]:
        self._require(self.channels % _FIELD == 0, "the channels must be a multiple of 8")
        self._require(not self.coarser or self.height % 2 == self.width % 2 == 0, "a coarser map needs even sides")
        return _over_map("diffdet_merge", self.width * self.channels // _FIELD, self.height, self.batch)


class MaxPool(Kernel):
    """Max pooling of an FP16 map over 3 x 3 cells, with a stride of 2."""

    source = "layers.cu"
    _fields_ = (*_fields(c_void_p, "input output"), *_fields(c_int, "batch channels height width"))

    def launches(self) -> list[Launch]:
        self._require(self.channels % _FIELD == 0, "the channels must be a multiple of 8")
        self._require(self.height % 2 == 0 and self.width % 2 == 0, "the sides must be even")
        return _over_map("diffdet_max_pool", self.width // 2 * self.channels // _FIELD, self.height // 2, self.batch)


class StemInput(Kernel):
    """Normalises 8-bit pixels to FP16, masks the padding, and packs 2 x 2 blocks for the first convolution."""

    source = "layers.cu"
    _fields_ = (*_fields(c_void_p, "image sizes mean deviation output"), *_fields(c_int, "batch height width"))

    def launches(self) -> list[Launch]:
        self._require(self.height % 2 == 0 and self.width % 2 == 0, "the sides must be even")
        return _over_map("diffdet_stem_input", 2 * (self.width // 2 + 3), self.height // 2 + 3, self.batch)
