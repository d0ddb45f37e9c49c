"""Whole frames as CUDA graphs: one upload, one launch for the backbone, every step and NMS, one download."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..plugins import native
from . import gpu
from .backend import Backend, T
from .device import Device
from .gpu_images import GpuImage
from .postprocess import check_finite, suppress_each
from .sampling import Graphs, Job, sample
from .settings import Settings

MAX_FRAMES = 8
"""Captures kept, least recently used out first. Each fixes its shapes and holds its own buffers."""

_MAX_SOURCE_BYTES = 64 << 20  # a larger image is resized on the host, which saves uploading it


def _resize_into(canvases: Any, images: Sequence[GpuImage], job: Job, device: Device) -> None:
    rule = job.settings.manifest.resize
    for index, image in enumerate(images):
        sizes = *image.shape[:2], *rule.scaled(image.shape), *canvases.shape[1:3]
        layout = image.pixel_bytes, image.bgr, rule.antialias
        native.Resize(image.address, device.address(canvases[index]), image.pitch, *sizes, *layout).run(device.stream)


def _on_gpu(job: Job) -> bool:
    """Whether the caller's images are there already, and the kernel can read them. If so, they are waited for."""
    if not (native.is_built() and isinstance(job.images[0], GpuImage)):
        return False
    for image in job.images:
        gpu.await_image(image.address, image.stream)
    return True


class _Slot:
    """The pinned memory of one job in flight."""

    def __init__(self, device: Device, outputs: list[Any], batch: int) -> None:
        self._device = device
        self.outputs = [device.pinned(tuple(output.shape), np.float32) for output in outputs]
        self.sizes = device.pinned((batch, 2), np.float32)
        self._bytes = np.empty(0, np.uint8)

    def pixels(self, count: int) -> np.ndarray:
        if count > len(self._bytes):
            self._bytes = self._device.pinned((count,), np.uint8)
        return self._bytes[:count]


class Frame:
    """The buffers and the capture for one shape, step count and ensemble rule."""

    def __init__(self, device: Device, graphs: Graphs, job: Job) -> None:
        self._device, self._graphs = device, graphs
        shape, settings = job.shape, job.settings
        self._source = device.empty((1,), np.uint8)
        self._image = device.empty((*shape[:3], 3), np.uint8)
        self._size = device.empty((shape.batch, 2), np.float32)
        self._noise = device.empty(job.noise.shape, np.float32)
        self._coefficients = graphs.put(settings.coefficients)
        self._uploaded_sizes = np.empty(0)
        self._uploaded_noise: Settings | None = None

        pooled, classes = (shape.batch, settings.pooled_steps, shape.boxes), len(settings.manifest.classes)
        self._boxes, self._scores = self._outputs = [device.empty((*pooled, n), np.float32) for n in (5, classes)]
        self._nms: native.Nms | None = None
        if native.is_built():
            count = settings.pooled_steps * shape.boxes
            nms = self._nms = native.Nms(steps=settings.groups, batch=shape.batch, classes=classes)
            nms.boxes_per_step, nms.threshold = count // settings.groups, settings.manifest.nms
            self._outputs = [device.empty((shape.batch, count, 7), np.float32)]
            self._workspace = device.empty((nms.workspace_bytes(),), np.uint8)
            tensors = self._boxes, self._scores, *self._outputs, self._workspace
            nms.boxes, nms.scores, nms.detections, nms.workspace = map(device.address, tensors)

        self._free = [_Slot(device, self._outputs, shape.batch)]
        self._prepare(job, self._free[0])
        self._enqueue()  # lets the libraries choose kernels and allocate, which a capture forbids
        device.synchronize()
        self._replay = device.capture(self._enqueue)

    def _enqueue(self) -> None:
        batch, pooled = self._boxes.shape[:2]
        steps = sample(self._graphs, self._image, self._size, self._noise, self._coefficients)
        for place, step in enumerate(steps, pooled - self._coefficients.shape[0]):
            for image in range(batch if place >= 0 else 0):
                self._device.copy(self._boxes[image][place], step.boxes[image])
                self._device.copy(self._scores[image][place], step.scores[image])
        if self._nms:
            self._nms.run(self._device.stream)

    def _upload(self, job: Job, slot: _Slot) -> Sequence[GpuImage]:
        """Returns the images that the resize kernel is to read; none where the host has resized them."""
        if _on_gpu(job):
            return job.images
        if not self._nms or any(image.nbytes > _MAX_SOURCE_BYTES for image in job.images):
            shape = tuple(self._image.shape)
            self._device.upload(self._image, job.pixels(slot.pixels(int(np.prod(shape))).reshape(shape)))
            return []
        staged, mapped = slot.pixels(sum(image.nbytes for image in job.images)), gpu.shares_memory()
        if not mapped and len(staged) > self._source.shape[0]:
            self._device.synchronize()  # an earlier job may still be reading the old buffer
            self._source = self._device.empty(staged.shape, np.uint8)
        base, start, images = staged.ctypes.data if mapped else self._device.address(self._source), 0, []
        for image in job.images:
            part = slice(start, start := start + image.nbytes)
            np.copyto(staged[part].reshape(image.shape), image)
            if not mapped:  # an integrated GPU reads the pinned memory where it is
                self._device.upload(self._source[part], staged[part])
            images.append(GpuImage(None, base + part.start, image.shape, 3 * image.shape[1], 3, False, 0))
        return images

    def _prepare(self, job: Job, slot: _Slot) -> None:
        _resize_into(self._image, self._upload(job, slot), job, self._device)
        if not np.array_equal(sizes := job.sizes, self._uploaded_sizes):
            slot.sizes[:] = self._uploaded_sizes = sizes
            self._device.upload(self._size, slot.sizes)
        if job.settings is not self._uploaded_noise:
            self._device.upload(self._noise, job.noise)  # pageable memory has been read when this returns
            self._uploaded_noise = job.settings

    def _download(self, slot: _Slot) -> None:
        for target, output in zip(slot.outputs, self._outputs, strict=True):
            self._device.download(target, output)

    def start(self, job: Job) -> Callable[[], list[np.ndarray]]:
        slot = self._free.pop() if self._free else _Slot(self._device, self._outputs, len(job.images))
        self._prepare(job, slot)
        self._replay()
        self._download(slot)
        wait = self._device.mark()

        def finish() -> list[np.ndarray]:
            wait()
            try:
                if not self._nms:
                    return suppress_each(slot.outputs[0], slot.outputs[1], job.settings)
                check_finite(slot.outputs[0])
                return [rows[rows[:, 6] >= 0] for rows in slot.outputs[0]]
            finally:
                self._free.append(slot)

        return finish

    def transfers(self, job: Job) -> dict[str, Callable[[], object]]:
        """What a frame enqueues besides the graphs, stage by stage."""
        slot = self._free[-1]
        stages: dict[str, Callable[[], object]] = {
            "upload": lambda: self._upload(job, slot),
            "download": lambda: self._download(slot),
        }
        if (nms := self._nms) and (images := self._upload(job, slot)):
            stages["resize"] = lambda: _resize_into(self._image, images, job, self._device)
            stages["NMS"] = lambda: nms.run(self._device.stream)
        return stages


class CapturingBackend(Backend):
    """A GPU back end that replays a captured `Frame` for each job."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._frames: OrderedDict[tuple[object, ...], Frame] = OrderedDict()

    def _frame(self, job: Job) -> Frame:
        key = (job.shape, job.settings.steps, job.settings.pooled_steps)
        if key not in self._frames:
            self.forget(keep=MAX_FRAMES - 1)
            frame = Frame(self._device, self.graphs(job.shape), job)
            self._frames[key] = frame
        self._frames.move_to_end(key)
        return self._frames[key]

    def forget(self, keep: int = 0) -> None:
        """Free all but the latest captures."""
        self._device.synchronize()
        while len(self._frames) > keep:
            self._frames.popitem(last=False)

    def start(self, job: Job) -> Callable[[], list[np.ndarray]]:
        return self._frame(job).start(job)

    def pixels(self, graphs: Graphs, job: Job) -> Any:
        if not _on_gpu(job):
            return super().pixels(graphs, job)
        canvases = self._device.empty((*job.shape[:3], 3), np.uint8)
        _resize_into(canvases, job.images, job, self._device)
        return canvases

    def _waited(self, enqueue: Callable[[], object]) -> Callable[[], object]:
        def run() -> None:
            enqueue()
            self._device.synchronize()

        return run

    def repeatable(self, work: Callable[[], T]) -> tuple[T, Callable[[], object]]:
        results = [work()]
        self._device.synchronize()
        replay = self._waited(self._device.capture(lambda: results.append(work())))
        replay()
        return results[-1], lambda: (replay(), results, work)  # the capture reads what these hold

    def stages(self, job: Job) -> dict[str, Callable[[], object]]:
        self.start(job)()
        own = {name: self._waited(enqueue) for name, enqueue in self._frame(job).transfers(job).items()}
        return {"upload": own["upload"], **super().stages(job), **own}

    def close(self) -> None:
        with self.active():
            self.forget()
