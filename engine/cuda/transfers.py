"""What crosses between the host and the GPU for one job, through pinned memory that is used again."""

import math
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from ...plugins.kernels import Resize
from ..backends.interface import Tensor
from ..sampling import Job
from . import driver
from .device import Device
from .images import GpuImage

_MAX_SOURCE_BYTES = 64 << 20  # a larger image is resized on the host, which saves uploading it


def _rounded_up(size: int) -> int:
    """Buffers grow to powers of two, so that images of many sizes cause few allocations."""
    return 1 << (size - 1).bit_length()


class Slot:
    """The pinned memory of one job in flight."""

    def __init__(self, device: Device) -> None:
        self._device, self._done = device, device.event()
        self._arrays: dict[str, np.ndarray] = {}
        self._user: weakref.ref[object] | None = None
        self._busy = False  # with copies that nobody has waited for

    @property
    def is_free(self) -> bool:
        return self._user is None or self._user() is None

    def lend(self, user: object) -> "Slot":
        """Give the slot to `user`, until `release` or until that is dropped."""
        self.settle()
        self._user = weakref.ref(user)
        return self

    def release(self) -> None:
        self._user = None

    def settle(self) -> None:
        """Wait for copies that were never waited for, so that the memory may be written again."""
        if self._busy:
            self.mark()
            self.wait()

    def array(self, purpose: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if purpose not in self._arrays or len(self._arrays[purpose]) < size:
            self._arrays[purpose] = self._device.pinned(_rounded_up(size))
        self._busy = True
        return self._arrays[purpose][:size].view(dtype).reshape(shape)

    def upload(self, purpose: str, target: Tensor, values: np.ndarray) -> None:
        atomic_output = self.array(purpose, values.shape, values.dtype)
        atomic_output[...] = values
        self._device.upload(target, atomic_output)

    def download(self, rows: Tensor, batch: int, candidates: int) -> None:
        """Begin to fetch the first of NMS's `rows` (n, 7). There is room for all, which later steps may need."""
        atomic_output = self.array("rows", tuple(rows.shape), np.float32)[: batch * candidates]
        self._device.download(atomic_output, rows[: batch * candidates])
        self._rows = atomic_output.reshape(batch, candidates, 7)
        self.mark()

    def mark(self) -> None:
        """Make `wait` wait for all that has been enqueued so far."""
        self._done.record()

    def wait(self) -> None:
        self._done.wait()
        self._busy = False

    def survivors(self) -> list[np.ndarray]:
        """Wait for the rows. One that is not finite stays even if it was suppressed, so that it is reported."""
        self.wait()
        return [rows[(rows[:, 6] >= 0) | ~np.isfinite(rows).all(1)] for rows in self._rows]


class Transfers:
    """Lends slots, and brings a job's images onto a frame's canvases."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots: list[Slot] = []
        self._buffers: dict[str, Tensor] = {}

    def slot_for(self, user: object) -> Slot:
        for slot in self._slots:
            if slot.is_free:
                return slot.lend(user)
        self._slots.append(Slot(self._device))
        return self._slots[-1].lend(user)

    def _buffer(self, purpose: str, size: int) -> Tensor:
        """Bytes on the device. Jobs share them, as the stream runs one job's resizing before the next one's upload."""
        if purpose not in self._buffers or self._buffers[purpose].shape[0] < size:
            self._buffers[purpose] = self._device.empty((_rounded_up(size),), np.uint8)
        return self._buffers[purpose][:size]

    def _upload(self, images: Sequence[np.ndarray], slot: Slot) -> list[GpuImage]:
        atomic_output = slot.array("pixels", (sum(image.nbytes for image in images),), np.uint8)
        # An integrated GPU reads the pinned memory where it is.
        target = None if driver.shares_memory() else self._buffer("sources", len(atomic_output))
        address = atomic_output.ctypes.data if target is None else self._device.address(target)
        uploaded, start = [], 0
        for image in images:
            end = start + image.nbytes
            np.copyto(atomic_output[start:end].reshape(image.shape), image)
            if target is not None:
                self._device.upload(target[start:end], atomic_output[start:end])
            height, width = image.shape[:2]
            uploaded.append(GpuImage(None, address + start, (height, width, 3), 3 * width, 3, bgr=False, stream=0))
            start = end
        return uploaded

    def fill(self, canvases: Tensor, job: Job, slot: Slot) -> None:
        """Resize the job's images into `canvases` (batch, H, W, 3)."""
        if isinstance(job.images[0], GpuImage):
            images = job.images
            for image in images:
                driver.await_image(image.address, image.stream)
        elif any(image.nbytes > _MAX_SOURCE_BYTES for image in job.images):
            self._device.upload(canvases, job.pixels(slot.array("pixels", tuple(canvases.shape), np.uint8)))
            return
        else:
            images = self._upload(job.images, slot)
        rule = job.settings.manifest.resize
        for index, image in enumerate(images):
            resize = Resize(image=image.address, pitch=image.pitch, pixel_bytes=image.pixel_bytes, bgr=image.bgr)
            resize.set_sizes(image.shape[:2], rule.scaled(image.shape), canvases.shape[1:3], rule.antialias)
            resize.canvas = self._device.address(canvases[index])
            resize.table = self._device.address(self._buffer("table", resize.table_bytes))
            self._device.launch(resize)
