"""The device buffers and CUDA graphs that run one frame: a batch of images, from pixels to detections.

Normally a frame is one CUDA graph, with the backbone, every DDIM step and NMS. For a caller who reads each step,
or who samples one image with several settings, the backbone and each step are separate graphs.
"""

import functools
from collections.abc import Hashable, Iterator

import numpy as np

from ...plugins.kernels import Nms
from ..backends.interface import Features, Graphs, Shape, Step, Tensor
from ..sampling import Job, denoise
from ..settings import Settings
from .capture import CapturedWork, Work
from .device import Device
from .transfers import Staging, Transfers

_BYTES_PER_CAPTURE = 8 << 20  # an estimate, since neither the driver nor TensorRT reports what a capture holds


class SamplingBuffers:
    """The device buffers for one number of boxes and of steps: the noise, the steps' outputs, and NMS's rows."""

    def __init__(self, device: Device, graphs: Graphs, batch: int, settings: Settings) -> None:
        self._device, self._graphs, self._batch = device, graphs, batch
        state_shape = (batch, settings.boxes, *settings.manifest.state_shape)
        self._noise = device.empty((settings.steps + 1, *state_shape), np.float32)
        self._state = device.empty(state_shape, np.float32)
        self._uploaded_noise: np.ndarray | None = None
        self._coefficients = graphs.put(settings.coefficients)

        self._pooled_steps = settings.pooled_steps  # the last steps, whose outputs are stored for NMS
        classes = len(settings.manifest.classes)
        candidates = self._pooled_steps * settings.boxes
        self._boxes = device.empty((batch, self._pooled_steps, settings.boxes, 5), np.float32)
        self._scores = device.empty((batch, self._pooled_steps, settings.boxes, classes), np.float32)
        self._rows = device.empty((batch * candidates, 7), np.float32)
        self._workspace = device.empty((Nms.workspace_bytes(batch, candidates),), np.uint8)

    def load_noise(self, settings: Settings, staging: Staging) -> None:
        """Upload the noise of `settings`, unless it is on the device already."""
        if settings.noise is not self._uploaded_noise:
            staging.upload("noise", self._noise, np.repeat(settings.noise[:, None], self._batch, 1))
            self._uploaded_noise = settings.noise

    def _head(self, features: Features, state: Tensor, noise: Tensor, coefficients: Tensor, final: bool) -> Step:
        """Enqueue one step, and copy its next state out, since PyTorch's graphs share the memory of their outputs."""
        step = self._graphs.head(features, state, noise, coefficients, final)
        if not final:
            self._device.copy(self._state, step.next_state)
        return step._replace(next_state=self._state)

    def enqueue_steps(self, features: Features) -> Iterator[None]:
        """Enqueue one DDIM step for each call of `next`, and store its boxes and scores."""
        for index, step in enumerate(denoise(self._head, features, self._noise, self._coefficients)):
            position = min(index, self._pooled_steps - 1)  # if only the last step counts, each overwrites the last
            for image in range(self._batch):
                self._device.copy(self._boxes[image][position], step.boxes[image])
                self._device.copy(self._scores[image][position], step.scores[image])
            yield

    def enqueue_nms(self, settings: Settings, steps_done: int) -> None:
        """Enqueue NMS over the last of the finished steps, as many as `settings` pools."""
        stored_steps = min(steps_done, self._pooled_steps)
        steps = min(stored_steps, settings.pooled_steps)
        # The kernel expects one image's steps right after another's, so only a batch of one may leave steps out.
        assert self._batch == 1 or steps == self._pooled_steps
        first_step = stored_steps - steps
        groups = min(settings.groups, steps)
        nms = Nms(
            boxes=self._device.address(self._boxes[0][first_step]),
            scores=self._device.address(self._scores[0][first_step]),
            detections=self._device.address(self._rows),
            steps=groups,
            batch=self._batch,
            boxes_per_step=steps * settings.boxes // groups,
            classes=len(settings.manifest.classes),
            threshold=settings.manifest.nms,
        )
        nms.use_workspace(self._device.address(self._workspace))
        self._device.launch(nms)

    def download(self, settings: Settings, steps_done: int, staging: Staging) -> None:
        """Enqueue the download of the rows that `enqueue_nms` wrote for the same arguments."""
        candidates = min(steps_done, self._pooled_steps, settings.pooled_steps) * settings.boxes
        staging.download(self._rows, self._batch, candidates)

    def close(self) -> None:
        del self._graphs


class CapturedFrame:
    """The buffers and CUDA graphs for one batch and canvas size. Each graph is captured when it first runs.

    `nbytes` estimates the device memory that the frame holds. It grows with each new number of boxes or steps.
    """

    def __init__(self, device: Device, graphs: Graphs, shape: Shape) -> None:
        self._device, self._graphs, self._batch = device, graphs, shape.batch
        allocated_before = device.allocated
        self._canvases = device.empty((shape.batch, shape.height, shape.width, 3), np.uint8)
        self._size = device.empty((shape.batch, 2), np.float32)
        self._uploaded_sizes = np.empty(0)
        self._features: dict[str, Tensor] = {}
        self._buffers: dict[Hashable, SamplingBuffers] = {}
        self._captures: dict[Hashable, CapturedWork] = {}
        self.nbytes = max(0, device.allocated - allocated_before)

    def close(self) -> None:
        """Release the execution contexts, graphs and buffers, even if an unfinished run still refers to the frame."""
        self._captures.clear()
        for buffers in self._buffers.values():
            buffers.close()
        self._buffers.clear()
        self._features.clear()
        del self._graphs

    @property
    def is_minimal(self) -> bool:
        """Whether the frame has buffers for just one number of boxes and steps, so a new one would be no smaller."""
        return len(self._buffers) == 1

    def load_images(self, job: Job, transfers: Transfers, staging: Staging) -> None:
        """Enqueue the upload and resizing of the job's images."""
        transfers.fill_canvases(self._canvases, job, staging)
        sizes = job.sizes
        if not np.array_equal(sizes, self._uploaded_sizes):
            staging.upload("sizes", self._size, sizes)
            self._uploaded_sizes = sizes

    def buffers_for(self, settings: Settings) -> SamplingBuffers:
        """Return the buffers for this number of boxes and steps, and allocate them the first time."""
        key = (settings.boxes, settings.steps, settings.pooled_steps)
        if key not in self._buffers:
            allocated_before = self._device.allocated
            self._buffers[key] = SamplingBuffers(self._device, self._graphs, self._batch, settings)
            self.nbytes += max(0, self._device.allocated - allocated_before)
        return self._buffers[key]

    def load(self, job: Job, transfers: Transfers, staging: Staging) -> SamplingBuffers:
        """Enqueue the uploads of everything that `run_whole` reads, and return the buffers to pass to it."""
        buffers = self.buffers_for(job.settings)
        self.load_images(job, transfers, staging)
        buffers.load_noise(job.settings, staging)
        return buffers

    def run_whole(self, buffers: SamplingBuffers, settings: Settings) -> None:
        """Enqueue the backbone, every step and NMS, as one graph."""
        key = ("whole", buffers, settings.manifest.nms)
        next(self._replay(key, functools.partial(self._enqueue_whole, buffers, settings)))

    def run_backbone(self) -> None:
        """Enqueue the backbone alone."""
        next(self._replay("backbone", self._enqueue_backbone))

    def run_steps(self, buffers: SamplingBuffers) -> Iterator[None]:
        """Enqueue one step for each call of `next`, on the features of the last `run_backbone`."""
        return self._replay(("steps", buffers), functools.partial(buffers.enqueue_steps, self._features))

    def _replay(self, key: Hashable, work: Work) -> Iterator[None]:
        """Replay the graphs that are stored under `key`, and capture them from `work` the first time."""
        if key not in self._captures:
            allocated_before = self._device.allocated
            self._captures[key] = CapturedWork(self._device, work)
            self.nbytes += max(0, self._device.allocated - allocated_before) + _BYTES_PER_CAPTURE
        return self._captures[key].replay(work)

    def _encode(self) -> dict[str, Tensor]:
        return {**self._graphs.backbone(self._canvases, self._size), "size": self._size}

    def _enqueue_whole(self, buffers: SamplingBuffers, settings: Settings) -> Iterator[None]:
        for _ in buffers.enqueue_steps(self._encode()):
            pass
        buffers.enqueue_nms(settings, settings.steps)
        yield

    def _enqueue_backbone(self) -> Iterator[None]:
        # Other graphs may overwrite a graph's outputs, so the features are copied to the tensors of the warm-up run.
        for name, output in self._encode().items():
            feature = self._features.setdefault(name, output)
            if self._device.address(feature) != self._device.address(output):
                self._device.copy(feature, output)
        yield
