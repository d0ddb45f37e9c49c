"""Copies a job's images to the GPU and its detections back, through pinned host memory that later jobs reuse."""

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


def _next_power_of_two(size: int) -> int:
    """Round a buffer's size up, so that images of many sizes cause few allocations."""
    return 1 << (size - 1).bit_length()


class Staging:
    """The pinned host arrays through which one job's uploads and downloads pass. Each job in flight has a set."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copies_done = device.event()
        self._arrays: dict[str, np.ndarray] = {}
        self._owner: weakref.ref[object] | None = None
        self._has_pending_copies = False

    @property
    def is_free(self) -> bool:
        return self._owner is None or self._owner() is None

    def acquire(self, owner: object) -> None:
        """Reserve the arrays until `release` is called or `owner` is dropped."""
        if self._has_pending_copies:  # the last owner gave up, and its copies may still use the arrays
            self.synchronize()
        self._owner = weakref.ref(owner)

    def release(self) -> None:
        self._owner = None

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return the pinned array of this name, in this shape. It is allocated anew only when it must grow."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._arrays or len(self._arrays[name]) < size:
            self._arrays[name] = self._device.pinned(_next_power_of_two(size))
        self._has_pending_copies = True
        return self._arrays[name][:size].view(dtype).reshape(shape)

    def upload(self, name: str, target: Tensor, values: np.ndarray) -> None:
        """Enqueue a copy of `values` to `target`, through the pinned array of this name."""
        pinned = self.array(name, values.shape, values.dtype)
        pinned[...] = values
        self._device.upload(target, pinned)

    def download(self, rows: Tensor, batch: int, candidates: int) -> None:
        """Enqueue the download of the first `batch * candidates` of NMS's `rows` (n, 7)."""
        count = batch * candidates
        # The array has room for all n rows, so that later steps, which have more candidates, need not allocate.
        pinned = self.array("rows", tuple(rows.shape), np.float32)[:count]
        self._device.download(pinned, rows[:count])
        self._rows = pinned.reshape(batch, candidates, 7)
        self._copies_done.record()

    def wait_for_rows(self) -> list[np.ndarray]:
        """Wait for the last `download`, and return each image's rows (n, 7) that NMS kept.

        A row that is not finite is returned even if it was suppressed, so that the caller reports it.
        """
        self._wait()
        return [rows[(rows[:, 6] >= 0) | ~np.isfinite(rows).all(1)] for rows in self._rows]

    def synchronize(self) -> None:
        """Wait for all the work that has been enqueued so far."""
        self._copies_done.record()
        self._wait()

    def _wait(self) -> None:
        self._copies_done.wait()
        self._has_pending_copies = False


class Transfers:
    """Keeps a pool of `Staging` arrays, and uploads and resizes a job's images."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool: list[Staging] = []
        self._scratch_buffers: dict[str, Tensor] = {}

    def acquire_staging(self, owner: object) -> Staging:
        """Reserve a free set of pinned arrays for `owner`. The pool grows if all are in use."""
        for staging in self._pool:
            if staging.is_free:
                break
        else:
            staging = Staging(self._device)
            self._pool.append(staging)
        staging.acquire(owner)
        return staging

    def fill_canvases(self, canvases: Tensor, job: Job, staging: Staging) -> None:
        """Enqueue the resizing of the job's images into `canvases` (batch, H, W, 3)."""
        if isinstance(job.images[0], GpuImage):
            images = job.images
            for image in images:
                driver.wait_for_image(image.address, image.stream)
        elif any(image.nbytes > _MAX_SOURCE_BYTES for image in job.images):
            resized = job.pixels(staging.array("pixels", tuple(canvases.shape), np.uint8))
            self._device.upload(canvases, resized)
            return
        else:
            images = self._upload(job.images, staging)
        rule = job.settings.manifest.resize
        for index, image in enumerate(images):
            resize = Resize(image=image.address, pitch=image.pitch, pixel_bytes=image.pixel_bytes, bgr=image.bgr)
            resize.set_sizes(image.shape[:2], rule.scaled(image.shape), canvases.shape[1:3], rule.antialias)
            resize.canvas = self._device.address(canvases[index])
            resize.table = self._device.address(self._scratch("table", resize.table_bytes))
            self._device.launch(resize)

    def _upload(self, images: Sequence[np.ndarray], staging: Staging) -> list[GpuImage]:
        """Enqueue the upload of RGB images, end to end, and return where the GPU will find each."""
        pinned = staging.array("pixels", (sum(image.nbytes for image in images),), np.uint8)
        if driver.shares_memory():  # an integrated GPU reads pinned memory directly
            target = None
            address = pinned.ctypes.data
        else:
            target = self._scratch("sources", len(pinned))
            address = self._device.address(target)
        uploaded = []
        start = 0
        for image in images:
            end = start + image.nbytes
            np.copyto(pinned[start:end].reshape(image.shape), image)
            if target is not None:
                self._device.upload(target[start:end], pinned[start:end])
            height, width = image.shape[:2]
            uploaded.append(GpuImage(address + start, (height, width, 3), pitch=3 * width))
            start = end
        return uploaded

    def _scratch(self, name: str, size: int) -> Tensor:
        """Return `size` bytes on the device.

        All jobs share them, since the stream finishes one job's resizing before it starts the next job's upload.
        """
        if name not in self._scratch_buffers or self._scratch_buffers[name].shape[0] < size:
            self._scratch_buffers[name] = self._device.empty((_next_power_of_two(size),), np.uint8)
        return self._scratch_buffers[name][:size]
