"""The sampler for a GPU. Each job replays a captured frame, and frames are cached within a memory budget."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ..backends.interface import Backend, Shape
from ..sampling import Job, Pending, Run, Sampler
from ..settings import Settings
from . import driver
from .device import Device
from .frames import CapturedFrame
from .transfers import Transfers


@dataclass(eq=False)
class _CacheEntry:
    frame: CapturedFrame
    shape: Shape  # of the job that the frame was made for
    limits: Hashable  # the back end's at that time
    run: "weakref.ref[Run] | None" = None  # the run whose features and DDIM state are in the frame

    @property
    def is_idle(self) -> bool:
        return self.run is None or self.run() is None

    def fits(self, shape: Shape) -> bool:
        """Return whether the frame has this batch and canvas size. It serves any number of boxes."""
        return (self.shape.batch, self.shape.height, self.shape.width) == (shape.batch, shape.height, shape.width)


class _PendingFrame:
    """A whole frame that has been enqueued, and whose rows will arrive in `staging`."""

    def __init__(self, sampler: Sampler, transfers: Transfers) -> None:
        self._sampler = sampler
        self.staging = transfers.acquire_staging(self)

    def wait(self) -> list[np.ndarray]:
        with self._sampler.exclusive():
            rows = self.staging.wait_for_rows()
            self.staging.release()
        return rows


class _CapturedRun:
    """A `Run` that replays a graph for the backbone and one for each step. No other job uses its frame meanwhile."""

    def __init__(self, job: Job, frame: CapturedFrame, transfers: Transfers) -> None:
        self._job, self._frame, self._transfers = job, frame, transfers
        self._staging = transfers.acquire_staging(self)

    def load(self) -> None:
        self._frame.load_images(self._job, self._transfers, self._staging)

    def encode(self) -> None:
        self._frame.run_backbone()

    def begin(self, settings: Settings) -> None:
        self._buffers = self._frame.buffers_for(settings)
        self._buffers.load_noise(settings, self._staging)
        self._steps = self._frame.run_steps(self._buffers)
        self._steps_done = 0

    def step(self) -> None:
        next(self._steps)
        self._steps_done += 1

    def suppress(self, settings: Settings) -> list[np.ndarray]:
        self._buffers.enqueue_nms(settings, self._steps_done)
        self._buffers.download(settings, self._steps_done, self._staging)
        return self._staging.wait_for_rows()

    def wait(self) -> None:
        self._staging.synchronize()


class CapturingSampler(Sampler):
    """A `Sampler` that resizes, samples and suppresses on the device, and replays CUDA graphs."""

    def __init__(self, backend: Backend, device: Device) -> None:
        super().__init__(backend)
        self._device = device
        self._transfers = Transfers(device)
        self._cache: list[_CacheEntry] = []  # least recently used first
        gpu = driver.first_gpu()
        assert gpu
        # The bytes that cached frames may hold. A Jetson gets less, since the system needs the same memory.
        self._budget = gpu.memory // (8 if gpu.shares_memory else 4)

    def open(self, job: Job) -> Run:
        entry = self._entry_for(job.shape)
        run = _CapturedRun(job, entry.frame, self._transfers)
        entry.run = weakref.ref(run)
        return run

    def start(self, job: Job) -> Pending:
        with self.exclusive():
            frame = self._entry_for(job.shape).frame
            pending = _PendingFrame(self, self._transfers)
            buffers = frame.load(job, self._transfers, pending.staging)
            frame.run_whole(buffers, job.settings)
            buffers.download(job.settings, job.settings.steps, pending.staging)
        return pending

    def _entry_for(self, shape: Shape) -> _CacheEntry:
        """Return an idle frame that fits `shape`, or else a new one, and make it the most recently used."""
        limits = self.backend.limits(shape)
        for entry in list(self._cache):
            if entry.is_idle and (entry.limits != limits or self._should_evict(entry, shape)):
                self._evict(entry)
        for entry in self._cache:
            if entry.is_idle and entry.fits(shape):
                self._cache.remove(entry)
                break
        else:
            entry = _CacheEntry(CapturedFrame(self._device, self.backend.graphs(shape), shape), shape, limits)
        self._cache.append(entry)
        return entry

    def _should_evict(self, entry: _CacheEntry, shape: Shape) -> bool:
        """Return whether an idle frame must go for the budget's sake, before a job of this shape runs."""
        if len(self._cache) == 1 and entry.fits(shape) and entry.frame.is_minimal:
            return False  # it would be captured again at once, for every image, and be just as large
        return sum(cached.frame.nbytes for cached in self._cache) > self._budget

    def _evict(self, entry: _CacheEntry) -> None:
        self._device.synchronize()
        self._cache.remove(entry)
        entry.frame.close()

    def _release(self) -> None:
        with self.backend.active():
            for entry in list(self._cache):
                self._evict(entry)
            del self._transfers
        super()._release()
