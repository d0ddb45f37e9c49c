"""Images that are already in GPU memory, from PyTorch, CuPy or any library with `__cuda_array_interface__`."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from ...data.levels import ReadOptions
from ...errors import DiffdetError
from ...geometry.tiles import Window

_LEGACY_STREAM = 1  # CU_STREAM_LEGACY
_RGB, _BGR = (1, 2, 3), (3, 2, 1)


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class GpuImage:
    """A view of 8-bit colour pixels that the GPU can read. Indexing it with a tile's window copies nothing."""

    address: int
    shape: tuple[int, int, int]  # (height, width, 3), even if the pixels have alpha
    pitch: int  # bytes from one row to the next
    pixel_bytes: int = 3  # 4 with alpha
    bgr: bool = False
    stream: int = 0  # the stream on which another library may still be writing the pixels
    owner: CudaArray | None = None  # keeps that library's memory alive

    @classmethod
    def of(cls, array: CudaArray, read_options: ReadOptions) -> "GpuImage":
        """Describe another library's array. Raise DiffdetError if the resize kernel cannot read it as it is."""
        interface = array.__cuda_array_interface__
        shape, typestr = tuple(interface["shape"]), interface["typestr"]
        is_colour = len(shape) == 3 and shape[2] in (3, 4)
        if not typestr.endswith("u1") or not is_colour or 0 in shape or interface.get("mask"):
            raise DiffdetError(f"a GPU image must be uint8, (h, w, 3) or (h, w, 4), not {typestr} {shape}")
        height, width, channels = shape
        pitch, pixel_bytes, channel_stride = interface.get("strides") or (width * channels, channels, 1)
        if channel_stride != 1 or pixel_bytes not in (3, 4) or pitch < width * pixel_bytes:
            raise DiffdetError("a GPU image's pixels must lie side by side within each row; make it contiguous")
        if read_options not in (ReadOptions(), ReadOptions(bands=_RGB), ReadOptions(bands=_BGR)):
            raise DiffdetError(f"a GPU image takes no levels or encoding, and only the bands {_RGB} or {_BGR}")
        return cls(
            address=interface["data"][0],
            shape=(height, width, 3),
            pitch=pitch,
            pixel_bytes=pixel_bytes,
            bgr=read_options.bands == _BGR,
            stream=interface.get("stream") or _LEGACY_STREAM,  # PyTorch names none, and its default is the legacy one
            owner=array,
        )

    def __getitem__(self, window: Window) -> "GpuImage":
        rows = range(self.shape[0])[window[0]]
        columns = range(self.shape[1])[window[1]]
        address = self.address + rows.start * self.pitch + columns.start * self.pixel_bytes
        return replace(self, address=address, shape=(len(rows), len(columns), 3))
