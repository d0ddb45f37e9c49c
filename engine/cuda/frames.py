"""A frame: the buffers and the captured graphs for one batch and canvas.

Whole, it is one graph: the backbone, every step and NMS. For a caller who reads each step, or who samples
one image in several ways, the backbone and each step are graphs of their own.
"""

import functools
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ...plugins.kernels import Nms
from ..backends.interface import Features, Graphs, Shape, Step, Tensor
from ..sampling import Job, denoise
from ..settings import Settings
from .capture import Recording
from .device import Device
from .transfers import Slot, Transfers

_RECORDING_BYTES = 8 << 20  # allowed for what the driver and TensorRT hold for each, which nobody reports


class Sampling:
    """The buffers for one count of boxes and of steps: the noise, the steps' pooled outputs, and NMS's rows."""

    def __init__(self, device: Device, graphs: Graphs, batch: int, settings: Settings) -> None:
        self._device, self._graphs, self._batch = device, graphs, batch
        state = (batch, settings.boxes, *settings.manifest.state_shape)
        self._noise = device.empty((settings.steps + 1, *state), np.float32)
        self._state = device.empty(state, np.float32)
        self._uploaded_noise: np.ndarray | None = None
        self._coefficients = graphs.put(settings.coefficients)
        self._pooled, candidates = settings.pooled_steps, settings.pooled_steps * settings.boxes
        self._boxes = device.empty((batch, self._pooled, settings.boxes, 5), np.float32)
        self._scores = device.empty((batch, self._pooled, settings.boxes, len(settings.manifest.classes)), np.float32)
        self._rows = device.empty((batch * candidates, 7), np.float32)
        self._workspace = device.empty((Nms.workspace_bytes(batch, candidates),), np.uint8)

    def load_noise(self, settings: Settings, slot: Slot) -> None:
        if settings.noise is not self._uploaded_noise:
            slot.upload("noise", self._noise, np.repeat(settings.noise[:, None], self._batch, 1))
            self._uploaded_noise = settings.noise

    def _head(self, features: Features, state: Tensor, noise: Tensor, coefficients: Tensor, final: bool) -> Step:
        """A step whose next state is in a buffer of ours: PyTorch's graphs share the memory of their outputs."""
        step = self._graphs.head(features, state, noise, coefficients, final)
        if not final:
            self._device.copy(self._state, step.next_state)
        return step._replace(next_state=self._state)

    def enqueue_steps(self, features: Features) -> Iterator[None]:
        for index, step in enumerate(denoise(self._head, features, self._noise, self._coefficients)):
            place = min(index, self._pooled - 1)
            for image in range(self._batch):
                self._device.copy(self._boxes[image][place], step.boxes[image])
                self._device.copy(self._scores[image][place], step.scores[image])
            yield

    def enqueue_nms(self, settings: Settings, steps_done: int) -> None:
        """Over the steps so far that `settings` pools. Only a batch of one may leave some of the buffers out."""
        stored = min(steps_done, self._pooled)
        steps = min(stored, settings.pooled_steps)
        assert self._batch == 1 or steps == self._pooled
        groups = min(settings.groups, steps)
        nms = Nms(steps=groups, batch=self._batch, boxes_per_step=steps * settings.boxes // groups)
        nms.classes, nms.threshold = len(settings.manifest.classes), settings.manifest.nms
        nms.boxes = self._device.address(self._boxes[0][stored - steps])
        nms.scores = self._device.address(self._scores[0][stored - steps])
        nms.detections = self._device.address(self._rows)
        nms.use_workspace(self._device.address(self._workspace))
        self._device.launch(nms)

    def download(self, settings: Settings, steps_done: int, slot: Slot) -> None:
        """Begin to fetch what `enqueue_nms` with the same arguments made."""
        candidates = min(steps_done, self._pooled, settings.pooled_steps) * settings.boxes
        slot.download(self._rows, self._batch, candidates)

    def close(self) -> None:
        del self._graphs


class Frame:
    def __init__(self, device: Device, graphs: Graphs, shape: Shape) -> None:
        self._device, self._graphs, self._batch = device, graphs, shape.batch
        before = device.allocated
        self._canvases = device.empty((shape.batch, shape.height, shape.width, 3), np.uint8)
        self._size = device.empty((shape.batch, 2), np.float32)
        self._uploaded_sizes = np.empty(0)
        self._features: dict[str, Tensor] = {}
        self._samplings: dict[Hashable, Sampling] = {}
        self._recordings: dict[Hashable, Recording] = {}
        self.nbytes = max(0, device.allocated - before)

    def close(self) -> None:
        """Let go of the contexts, graphs and buffers, even if an unfinished run still refers to the frame."""
        self._recordings.clear()
        while self._samplings:
            self._samplings.popitem()[1].close()
        self._features.clear()
        del self._graphs

    @property
    def samplings(self) -> int:
        return len(self._samplings)

    def load_images(self, job: Job, transfers: Transfers, slot: Slot) -> None:
        transfers.fill(self._canvases, job, slot)
        sizes = job.sizes
        if not np.array_equal(sizes, self._uploaded_sizes):
            slot.upload("sizes", self._size, sizes)
            self._uploaded_sizes = sizes

    def sampling(self, settings: Settings) -> Sampling:
        key = settings.boxes, settings.steps, settings.pooled_steps
        if key not in self._samplings:
            before = self._device.allocated
            self._samplings[key] = Sampling(self._device, self._graphs, self._batch, settings)
            self.nbytes += max(0, self._device.allocated - before)
        return self._samplings[key]

    def load(self, job: Job, transfers: Transfers, slot: Slot) -> Sampling:
        """Enqueue all that `run_whole` reads."""
        sampling = self.sampling(job.settings)
        self.load_images(job, transfers, slot)
        sampling.load_noise(job.settings, slot)
        return sampling

    def _play(self, key: Hashable, work: Callable[[], Iterator[None]]) -> Iterator[None]:
        if key not in self._recordings:
            before = self._device.allocated
            self._recordings[key] = Recording(self._device, work)
            self.nbytes += max(0, self._device.allocated - before) + _RECORDING_BYTES
        return self._recordings[key].play(work)

    def _backbone(self) -> dict[str, Tensor]:
        return {**self._graphs.backbone(self._canvases, self._size), "size": self._size}

    def _whole(self, sampling: Sampling, settings: Settings) -> Iterator[None]:
        for _ in sampling.enqueue_steps(self._backbone()):
            pass
        sampling.enqueue_nms(settings, settings.steps)
        yield

    def _backbone_apart(self) -> Iterator[None]:
        """The features must outlast other graphs, so they are kept where the first, uncaptured run left them."""
        for name, made in self._backbone().items():
            kept = self._features.setdefault(name, made)
            if self._device.address(kept) != self._device.address(made):
                self._device.copy(kept, made)
        yield

    def run_whole(self, sampling: Sampling, settings: Settings) -> None:
        next(self._play(("whole", sampling, settings.manifest.nms), functools.partial(self._whole, sampling, settings)))

    def run_backbone(self) -> None:
        next(self._play("backbone", self._backbone_apart))

    def run_steps(self, sampling: Sampling) -> Iterator[None]:
        """After `run_backbone`: enqueue one step for each `next`."""
        return self._play(("steps", sampling), functools.partial(sampling.enqueue_steps, self._features))
