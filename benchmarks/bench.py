"""The work of `diffdet bench`: it chooses the model and the image, measures them, and records how."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..data.drawing import write_picture
from ..data.files import user_cache
from ..data.images import read_image
from ..data.simulation import radar_scene
from ..engine import ENGINE_PRECISIONS, PRECISIONS
from ..engine.backends.selection import best_backend
from ..engine.bundle import Bundle
from ..engine.cuda import driver
from ..engine.detector import Detector
from ..engine.settings import Options, Settings
from ..errors import DiffdetError, require
from . import JOBS, machine
from .latency import Report, benchmark
from .provenance import Provenance

if TYPE_CHECKING:
    from .plan import Plans

_SCENE_SIZE = (640, 512)


@dataclass(frozen=True)
class Request:
    """What to measure. The fields follow the options of `diffdet bench`."""

    model: Path | None = None
    job: str | None = None  # one of `JOBS`, in place of `model`
    backend: str | None = None
    precision: str | None = None
    image: Path | None = None  # by default a simulated scene
    size: tuple[int, int] | None = None  # that scene's width and height
    sampling: Options = field(default_factory=Options)
    batches: Sequence[int] = (1,)
    seconds: float = 2.0  # for each figure
    peers: Sequence[str] = ()
    peer_precisions: Sequence[str] = PRECISIONS
    kernels: bool = False
    command: str | None = None  # the command line, for the record's provenance


class Result(NamedTuple):
    figures: "Report | Plans"  # prints as a table
    record: dict[str, Any]  # for a JSON file


def _with_job(request: Request, needs_graphs: bool) -> Request:
    """Return the request with its job's bundle, image size and boxes filled in. The bundle is made on first use."""
    if request.job is None:
        return request
    require("--job", "export" if needs_graphs else "torch")
    from .jobs import job_bundle

    job = JOBS[request.job]
    model = job_bundle(job.family, job.classes, user_cache() / "jobs", needs_graphs)
    if request.precision == "int8" and needs_graphs:
        from ..calibration.procedure import calibrate_for_timing

        calibrate_for_timing(model)
    return replace(
        request, model=model, size=request.size or job.size, sampling={"boxes": job.boxes, **request.sampling}
    )


def _check_kernels_can_run() -> None:
    require("timing kernels", "torch")
    gpu = driver.first_gpu()
    reason = driver.why_no_kernels(gpu) if gpu else "there is no GPU; leave out --kernels"
    if reason:
        raise DiffdetError(f"--kernels cannot run: {reason}")


def count_traffic(request: Request) -> Result:
    """Count a GPU frame's launches and bytes from TensorRT-RTX's plan. It times nothing, and needs no GPU."""
    if request.precision not in (None, *ENGINE_PRECISIONS):
        raise DiffdetError(f"an engine has no {request.precision}; choose from {', '.join(ENGINE_PRECISIONS)}")
    from ..engine.backends.tensorrt.inspection import planner
    from .plan import plan_frames

    planner()  # Without TensorRT-RTX this raises now, before a job's model is made.
    request = _with_job(request, needs_graphs=True)
    bundle = Bundle.open(request.model)
    width, height = request.size or _SCENE_SIZE
    if request.image:
        height, width = read_image(request.image).shape[:2]
    precision = request.precision or bundle.manifest.precisions.get("tensorrt", "fp16")
    settings = Settings.of(bundle.manifest, request.sampling)
    plans = plan_frames(bundle, precision, settings, (height, width), request.batches[0])
    return Result(plans, {**plans.to_json(), "provenance": Provenance.record(request.command, bundle).to_json()})


def measure(request: Request, announce: Callable[[str], object]) -> Result:
    """Time a frame, and any peers and kernels. Before the timing, `announce` gets a line that says what will run."""
    if request.kernels:
        _check_kernels_can_run()
    if request.job:
        request = _with_job(request, needs_graphs=(request.backend or best_backend()) != "torch")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Detector(request.model, request.backend, request.precision) as detector,
    ):
        path = request.image or Path(scratch, "scene.jpg")
        if request.image is None:
            width, height = request.size or _SCENE_SIZE
            write_picture(path, radar_scene(height, width)[0])
        image = read_image(path)
        size = image.shape[:2]
        # A frame is not tiled, and every score is kept, so that the time does not depend on how much a model finds.
        sampling: Options = {**request.sampling, "score": 0, "tile": 0}
        # With an explicit number of boxes, the detector never splits a crowded image.
        sampling["boxes"] = detector.settings(**sampling).for_tile(size).boxes
        settings = detector.settings(**sampling)
        canvas = settings.manifest.resize.canvas(size)
        announce(f"{detector}; {size[1]} x {size[0]} as {canvas[1]} x {canvas[0]}; {settings}")
        report = benchmark(request.model, detector, path, request.batches, request.seconds, sampling)
        if request.peers:
            from .peer_timing import PeerComparison

            comparison = PeerComparison(request.model, detector, image, sampling)
            comparison.add_to(report, request.peers, request.peer_precisions, request.seconds)
    if request.kernels:
        from .kernels import time_kernels

        report.kernels = time_kernels(request.seconds / 4)
    record = {
        "family": detector.family,
        "backend": detector.backend,
        "precision": detector.precision,
        "device": detector.device,
        "image": str(request.image or "simulated"),
        "image_hw": size,
        "canvas_hw": canvas,
        "steps": settings.steps,
        "boxes": settings.boxes,
        "ensemble": settings.ensemble,
        "machine": machine.describe(),
        "provenance": Provenance.record(request.command, detector.bundle, detector.backend).to_json(),
        **asdict(report),
    }
    return Result(report, record)
