"""Images that already lie in GPU memory, as torch, CuPy and others describe them."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from ...data.levels import ReadOptions
from ...errors import DiffdetError
from ...geometry.tiles import Window

_LEGACY_STREAM = 1
_RGB, _BGR = (1, 2, 3), (3, 2, 1)


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class GpuImage:
    owner: object  # keeps the memory alive
    address: int
    shape: tuple[int, int, int]
    pitch: int
    pixel_bytes: int
    bgr: bool
    stream: int  # on which its pixels may still be being written

    @classmethod
    def of(cls, array: CudaArray, read_options: ReadOptions) -> "GpuImage":
        interface = array.__cuda_array_interface__
        shape, kind = tuple(interface["shape"]), interface["typestr"]
        if kind[1:] != "u1" or shape[2:] not in ((3,), (4,)) or 0 in shape or interface.get("mask"):
            raise DiffdetError(f"a GPU image must be uint8, (h, w, 3) or (h, w, 4), not {kind} {shape}")
        pitch, pixel_bytes, step = interface.get("strides") or (shape[1] * shape[2], shape[2], 1)
        if step != 1 or pixel_bytes not in (3, 4) or pitch < shape[1] * pixel_bytes:
            raise DiffdetError("a GPU image's pixels must lie side by side within each row; make it contiguous")
        if read_options not in (ReadOptions(), ReadOptions(bands=_RGB), ReadOptions(bands=_BGR)):
            raise DiffdetError(f"a GPU image takes no levels or encoding, and only the bands {_RGB} or {_BGR}")
        # PyTorch names no stream. Its default one is the legacy stream.
        stream = interface.get("stream") or _LEGACY_STREAM
        return cls(
            array, interface["data"][0], (shape[0], shape[1], 3), pitch, pixel_bytes, read_options.bands == _BGR, stream
        )

    def __getitem__(self, window: Window) -> "GpuImage":
        rows, cols = (range(length)[part] for length, part in zip(self.shape, window, strict=False))
        address = self.address + rows.start * self.pitch + cols.start * self.pixel_bytes
        return replace(self, address=address, shape=(len(rows), len(cols), 3))
