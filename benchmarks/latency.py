"""Measures a detector's latency, throughput and memory."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data.images import read_image
from ..engine.cuda import driver
from ..engine.detector import Detector
from ..engine.sampling import Job, Sampler
from ..engine.settings import Options
from ..errors import DiffdetError
from .timing import HEADING, Timing, measure, measure_stages

_FIRST_DETECTION_SCRIPT = """
import json, sys, diffdet
model, backend, precision, image, options = json.loads(sys.argv[1])
diffdet.Detector(model, backend, precision)(image, **options)
print(flush=True)
"""


@dataclass
class Report:
    """The figures of one `diffdet bench`. The fields' names are keys of its JSON.

    `frame` and each peer are timed from a decoded image on the host to detections on the host.
    """

    frame: Timing
    stages: dict[str, Timing]
    images_per_second: dict[int, float]  # by batch size
    first_detection_s: float
    peak_host_mb: float
    gpu_in_use_mb: float | None
    peers: dict[str, Timing] = field(default_factory=dict)
    fastest_peer: str | None = None  # among those of the detector's precision
    other_backends: dict[str, Timing] = field(default_factory=dict)  # diffdet's, timed among the peers
    absent_peers: dict[str, str] = field(default_factory=dict)  # why each could not be timed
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
        rates = [f"{rate:.1f} at batch {batch}" for batch, rate in self.images_per_second.items()]
        lines.append(f"images a second: {', '.join(rates)}")
        lines.append(f"first detection in a new process: {self.first_detection_s:.2f} s")
        on_gpu = f", {self.gpu_in_use_mb:.0f} MB in use on the GPU" if self.gpu_in_use_mb else ""
        lines.append(f"memory: {self.peak_host_mb:.0f} MB at most on the host{on_gpu}")
        return "\n".join(lines)


def _first_detection(model: Path | None, detector: Detector, image: Path, options: Options) -> float:
    """Return the seconds from starting a new Python process to its first detections."""
    bundle = str(model) if model else None
    arguments = json.dumps([bundle, detector.backend, detector.precision, str(image), options])
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _FIRST_DETECTION_SCRIPT, arguments], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise DiffdetError("detecting in a new process failed; see its message above")
        return time.perf_counter() - start


def _throughput(
    detector: Detector, image: np.ndarray, batch: int, seconds: float, frame_ms: float, options: Options
) -> float:
    """Return the images a second of `Detector.stream`. One run streams 1 to 16 batches, in a tenth of `seconds`."""
    run_ms = 1000 * seconds / 10
    count = batch * int(np.clip(run_ms / frame_ms / batch, 1, 16))

    def stream() -> None:
        for _ in detector.stream([image] * count, batch=batch, **options):
            pass

    return 1000 / measure(stream, seconds, per=count).median


def _peak_host_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10  # macOS counts bytes, and Linux kilobytes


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
    model: Path | None, detector: Detector, path: Path, batches: Sequence[int], seconds: float, options: Options
) -> Report:
    """Time `detector`, which was opened from `model`, on one image file. Each figure takes about `seconds`."""
    image = read_image(path)
    frame = measure(lambda: detector(image, **options), seconds)
    stages = {"read (not in the frame)": measure(lambda: read_image(path), seconds / 4)}
    sampler, job = detector.sampler, Job([image], detector.settings(**options).for_tile(image.shape))
    with sampler.exclusive():
        on_gpu = driver.memory_in_use() / 2**20 if detector.device != "CPU" else None
        on_host = _peak_host_mb()
        stages |= measure_stages(lambda: _stages(sampler, job), seconds)
    throughput = {batch: _throughput(detector, image, batch, seconds, frame.median, options) for batch in batches}
    return Report(frame, stages, throughput, _first_detection(model, detector, path, options), on_host, on_gpu)
