"""Latency, throughput and memory of a detector."""

import json
import resource
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..data.images import read_image
from ..engine.cuda import driver
from ..engine.detector import Detector
from ..engine.sampling import Job, Sampler
from ..errors import DiffdetError
from .timing import HEADING, Timing, measure, measure_stages

_FIRST = """
import json, sys, diffdet
model, backend, precision, image, options = json.loads(sys.argv[1])
diffdet.Detector(model, backend, precision)(image, **options)
print(flush=True)
"""


@dataclass
class Report:
    """`frame` runs from a decoded image on the host to detections on the host, as do the peers."""

    frame: Timing
    stages: dict[str, Timing]
    images_per_second: dict[int, float]  # by batch
    first_detection_s: float
    peak_host_mb: float
    gpu_in_use_mb: float | None
    peers: dict[str, Timing] = field(default_factory=dict)
    fastest_peer: str | None = None  # of the detector's own precision
    other_backends: dict[str, Timing] = field(default_factory=dict)  # diffdet's own, in the same turns
    absent_peers: dict[str, str] = field(default_factory=dict)  # and why
    kernels: dict[str, Timing] = field(default_factory=dict)

    def __str__(self) -> str:
        def row(name: str, timing: Timing, note: str = "") -> str:
            return f"{name:<46}{timing}  {note}".rstrip()

        lines = [" " * 46 + HEADING, row("frame", self.frame)]
        lines += [row(f"  {name}", timing) for name, timing in self.stages.items()]
        for name, timing in (self.other_backends | self.peers).items():
            fastest = "; the fastest peer of this precision" if name == self.fastest_peer else ""
            lines.append(row(name, timing, f"{timing.median / self.frame.median:.2f}x our time{fastest}"))
        lines += [f"{name} was not timed: {reason}" for name, reason in self.absent_peers.items()]
        lines += [row(name, timing) for name, timing in self.kernels.items()]
        lines.append(
            "images a second: " + ", ".join(f"{n:.1f} at batch {b}" for b, n in self.images_per_second.items())
        )
        on_gpu = f", {self.gpu_in_use_mb:.0f} MB in use on the GPU" if self.gpu_in_use_mb else ""
        lines.append(f"first detection in a new process: {self.first_detection_s:.2f} s")
        return "\n".join([*lines, f"memory: {self.peak_host_mb:.0f} MB at most on the host{on_gpu}"])


def _first_detection(model: Path | None, detector: Detector, image: Path, options: dict[str, Any]) -> float:
    arguments = json.dumps([model and str(model), detector.backend, detector.precision, str(image), options])
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", _FIRST, arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise DiffdetError("detecting in a new process failed; see its message above")
        return time.perf_counter() - start


def _throughput(
    detector: Detector, image: np.ndarray, batch: int, seconds: float, latency: float, options: dict[str, Any]
) -> float:
    count = batch * int(np.clip(seconds * 100 / latency / batch, 1, 16))
    timing = measure(lambda: deque(detector.stream([image] * count, batch=batch, **options), maxlen=0), seconds, count)
    return 1000 / timing.median


def _stages(sampler: Sampler, job: Job) -> Iterator[str]:
    """Run a job stage by stage, and yield each stage's name once it has finished."""
    run = sampler.open(job)
    run.load()
    run.wait()
    yield "resize"
    run.encode()
    run.wait()
    yield "backbone"
    run.begin(job.settings)
    for number in range(1, job.settings.steps + 1):
        run.step()
        run.wait()
        yield f"step {number}"
    run.suppress(job.settings)
    yield "NMS"


def benchmark(
    model: Path | None, detector: Detector, path: Path, batches: Sequence[int], seconds: float, **options: Any
) -> Report:
    """Time `detector`, which was opened from `model`, on one image file. Each figure takes about `seconds`."""
    image = read_image(path)
    frame = measure(lambda: detector(image, **options), seconds)
    stages = {"read (not in the frame)": measure(lambda: read_image(path), seconds / 4)}
    sampler, job = detector.sampler, Job([image], detector.settings(**options).for_tile(image.shape))
    with sampler.turn():
        on_gpu = driver.memory_in_use() / 2**20 if detector.device != "CPU" else None
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        stages |= measure_stages(lambda: _stages(sampler, job), seconds)
    throughput = {batch: _throughput(detector, image, batch, seconds, frame.median, options) for batch in batches}
    return Report(frame, stages, throughput, _first_detection(model, detector, path, options), on_host, on_gpu)
