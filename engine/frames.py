"""Whole frames as CUDA graphs: one upload, one launch for the backbone, every step and NMS, one download."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..plugins import native
from .backend import Backend
from .postprocess import check_finite, suppress
from .sampling import Graphs, Job, Settings, sample

MAX_FRAMES = 8
"""Captures kept, least recently used out first. Each fixes its shapes and holds its own buffers."""


class Device(Protocol):
    """One CUDA stream and its memory, from pycuda or PyTorch. Tensors index along their first axis."""

    @property
    def stream(self) -> int: ...

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any: ...

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray: ...

    def address(self, tensor: Any) -> int: ...

    def upload(self, target: Any, source: np.ndarray) -> None: ...

    def download(self, target: np.ndarray, source: Any) -> None: ...

    def copy(self, target: Any, source: Any) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` enqueues, without running it, and return what replays it."""

    def synchronize(self) -> None: ...


class _Mirror:
    """A device tensor and its twin in pinned host memory."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
        self.host, self.tensor = device.pinned(shape, dtype), device.empty(shape, dtype)


class Frame:
    """The buffers and the capture for one shape, step count and ensemble rule."""

    def __init__(self, device: Device, graphs: Graphs, job: Job) -> None:
        self._device, self._graphs = device, graphs
        shape, settings = job.shape, job.settings
        self._image = _Mirror(device, (*shape[:3], 3), np.uint8)
        self._size = _Mirror(device, (shape.batch, 2))
        self._noise = _Mirror(device, job.noise.shape)
        self._coefficients = graphs.put(settings.coefficients)
        self._uploaded: Settings | None = None
        self._size.host[:] = 0

        pooled, classes = (shape.batch, settings.pooled_steps, shape.boxes), len(settings.manifest.classes)
        self._nms: native.Nms | None = None
        if native.is_built():
            self._boxes, self._scores = (device.empty((*pooled, n), np.float32) for n in (5, classes))
            self._outputs = [_Mirror(device, (shape.batch, pooled[1] * pooled[2], 7))]
            nms = self._nms = native.Nms(steps=settings.groups, batch=shape.batch, classes=classes)
            nms.boxes_per_step = pooled[1] * pooled[2] // settings.groups
            self._workspace = device.empty((native.nms_workspace(nms),), np.uint8)
            tensors = self._boxes, self._scores, self._outputs[0].tensor, self._workspace
            nms.boxes, nms.scores, nms.detections, nms.workspace = map(device.address, tensors)
            nms.threshold = settings.manifest.nms
        else:
            self._outputs = [_Mirror(device, (*pooled, n)) for n in (5, classes)]
            self._boxes, self._scores = (output.tensor for output in self._outputs)

        self._upload(job)
        self._enqueue()  # lets the libraries choose kernels and allocate, which a capture forbids
        device.synchronize()
        self._replay = device.capture(self._enqueue)

    def _enqueue(self) -> None:
        batch, pooled = self._boxes.shape[:2]
        steps = sample(self._graphs, self._image.tensor, self._size.tensor, self._noise.tensor, self._coefficients)
        for slot, step in enumerate(steps, pooled - self._coefficients.shape[0]):
            for image in range(batch if slot >= 0 else 0):
                self._device.copy(self._boxes[image][slot], step.boxes[image])
                self._device.copy(self._scores[image][slot], step.scores[image])
        if self._nms:
            native.nms(self._nms, self._device.stream)

    def _upload(self, job: Job) -> None:
        self._device.upload(self._image.tensor, job.pixels(self._image.host))
        if not np.array_equal(sizes := job.sizes, self._size.host):
            self._size.host[:] = sizes
            self._device.upload(self._size.tensor, self._size.host)
        if job.settings is not self._uploaded:
            self._noise.host[:] = job.noise
            self._device.upload(self._noise.tensor, self._noise.host)
            self._uploaded = job.settings

    def run(self, job: Job) -> list[np.ndarray]:
        self._upload(job)
        self._replay()
        for output in self._outputs:
            self._device.download(output.host, output.tensor)
        self._device.synchronize()
        results = [output.host for output in self._outputs]
        if not self._nms:
            return [suppress(boxes, scores, job.settings) for boxes, scores in zip(*results, strict=True)]
        check_finite(*results)
        return [rows[rows[:, 6] >= 0] for rows in results[0]]


class CapturingBackend(Backend):
    """A GPU back end that replays a captured `Frame` for each job."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._frames: OrderedDict[tuple[object, ...], Frame] = OrderedDict()

    def frame(self, job: Job) -> Frame:
        key = (job.shape, job.settings.steps, job.settings.pooled_steps)
        if key not in self._frames:
            if len(self._frames) == MAX_FRAMES:
                self._frames.popitem(last=False)
            frame = Frame(self._device, self.graphs(job.shape), job)
            self._frames[key] = frame
        self._frames.move_to_end(key)
        return self._frames[key]

    def detect(self, job: Job) -> list[np.ndarray]:
        return self.frame(job).run(job)

    def close(self) -> None:
        with self.active():
            self._frames.clear()
