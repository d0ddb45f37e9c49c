"""Sampling on a GPU: each job replays a captured frame, and frames are kept for as long as memory allows."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ..backends.interface import Backend
from ..sampling import Job, Pending, Run, Sampler
from ..settings import Settings
from . import driver
from .device import Device
from .frames import Frame
from .transfers import Transfers


@dataclass(eq=False)
class _Kept:
    frame: Frame
    canvas: tuple[int, int, int]
    limits: Hashable
    run: "weakref.ref[Run] | None" = None  # whose features and state are in the frame

    @property
    def is_free(self) -> bool:
        return self.run is None or self.run() is None


class _Download:
    """A whole frame that is on its way."""

    def __init__(self, sampler: Sampler, transfers: Transfers) -> None:
        self._sampler = sampler
        self.slot = transfers.slot_for(self)

    def wait(self) -> list[np.ndarray]:
        with self._sampler.turn():
            rows = self.slot.survivors()
            self.slot.release()
        return rows


class _CapturedRun:
    """Has a frame to itself, until it is dropped."""

    def __init__(self, job: Job, frame: Frame, transfers: Transfers) -> None:
        self._job, self._frame, self._transfers = job, frame, transfers
        self._slot = transfers.slot_for(self)

    def load(self) -> None:
        self._frame.load_images(self._job, self._transfers, self._slot)

    def encode(self) -> None:
        self._frame.run_backbone()

    def begin(self, settings: Settings) -> None:
        self._sampling = self._frame.sampling(settings)
        self._sampling.load_noise(settings, self._slot)
        self._steps, self._steps_done = self._frame.run_steps(self._sampling), 0

    def step(self) -> None:
        next(self._steps)
        self._steps_done += 1

    def suppress(self, settings: Settings) -> list[np.ndarray]:
        self._sampling.enqueue_nms(settings, self._steps_done)
        self._sampling.download(settings, self._steps_done, self._slot)
        return self._slot.survivors()

    def wait(self) -> None:
        self._slot.mark()
        self._slot.wait()


class CapturingSampler(Sampler):
    def __init__(self, backend: Backend, device: Device) -> None:
        super().__init__(backend)
        self._device, self._transfers = device, Transfers(device)
        self._kept: list[_Kept] = []  # least recently used first
        gpu = driver.first_gpu()
        assert gpu
        self.budget = gpu.memory // (8 if gpu.shares_memory else 4)
        """Bytes that idle frames may hold. A Jetson's memory is the system's too."""

    def _drop(self, kept: _Kept) -> None:
        self._device.synchronize()
        self._kept.remove(kept)
        kept.frame.close()

    def _frame_for(self, job: Job) -> _Kept:
        shape = job.shape
        limits = self.backend.limits(shape)
        held = sum(kept.frame.nbytes for kept in self._kept)
        for kept in [kept for kept in self._kept if kept.is_free]:
            # However large the one frame that a caller repeats, dropping it would gain nothing.
            is_repeated = kept.canvas == shape[:3] and len(self._kept) == 1 and kept.frame.samplings == 1
            if kept.limits != limits or (held > self.budget and not is_repeated):
                held -= kept.frame.nbytes
                self._drop(kept)
        for kept in self._kept:
            if kept.is_free and kept.canvas == shape[:3]:
                self._kept.remove(kept)
                break
        else:
            kept = _Kept(Frame(self._device, self.backend.graphs(shape), shape), shape[:3], limits)
        self._kept.append(kept)
        return kept

    def open(self, job: Job) -> Run:
        kept = self._frame_for(job)
        run = _CapturedRun(job, kept.frame, self._transfers)
        kept.run = weakref.ref(run)
        return run

    def start(self, job: Job) -> Pending:
        with self.turn():
            frame, download = self._frame_for(job).frame, _Download(self, self._transfers)
            sampling = frame.load(job, self._transfers, download.slot)
            frame.run_whole(sampling, job.settings)
            sampling.download(job.settings, job.settings.steps, download.slot)
        return download

    def _release(self) -> None:
        with self.backend.active():
            for kept in list(self._kept):
                self._drop(kept)
            del self._transfers
        super()._release()
