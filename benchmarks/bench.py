"""What `diffdet bench` does: choose the model and the image, measure them, and record how."""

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
    command: str | None = None


class Result(NamedTuple):
    figures: "Report | Plans"  # prints as a table
    record: dict[str, Any]  # for a JSON file


def _with_job(request: Request, needs_graphs: bool) -> Request:
    """The request with its job's bundle, image size and boxes filled in. The bundle is made on first use."""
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
    obstacle = driver.why_no_kernels(gpu) if gpu else "there is no GPU; leave it out"
    if obstacle:
        raise DiffdetError(f"--kernels cannot run: {obstacle}")


def count_traffic(request: Request) -> Result:
    """Count a GPU frame's launches and bytes from TensorRT-RTX's plan. It times nothing, and needs no GPU."""
    if request.precision not in (None, *ENGINE_PRECISIONS):
        raise DiffdetError(f"an engine has no {request.precision}; choose from {', '.join(ENGINE_PRECISIONS)}")
    from ..engine.backends.tensorrt.inspection import planner
    from .plan import plan

    planner()  # refuses before a job's model is made
    request = _with_job(request, needs_graphs=True)
    bundle = Bundle.open(request.model)
    width, height = request.size or _SCENE_SIZE
    if request.image:
        height, width = read_image(request.image).shape[:2]
    precision = request.precision or bundle.manifest.precisions.get("tensorrt", "fp16")
    plans = plan(bundle, precision, Settings.of(bundle.manifest, request.sampling), (height, width), request.batches[0])
    return Result(plans, {**plans.to_json(), "provenance": Provenance.record(request.command, bundle).to_json()})


def measure(request: Request, announce: Callable[[str], object]) -> Result:
    """Time a frame, and any peers and kernels. `announce` is told what will run, before the timing starts."""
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
        sampling: dict[str, Any] = {**request.sampling, "score": 0, "tile": 0}
        sampling["boxes"] = detector.settings(**sampling).for_tile(size).boxes  # chosen boxes are never split
        settings = detector.settings(**sampling)
        canvas = settings.manifest.resize.canvas(size)
        announce(f"{detector}; {size[1]} x {size[0]} as {canvas[1]} x {canvas[0]}; {settings}")
        report = benchmark(request.model, detector, path, request.batches, request.seconds, **sampling)
        if request.peers:
            from .peer_timing import Comparison

            comparison = Comparison(request.model, detector, image, sampling)
            comparison.add_to(report, request.peers, request.peer_precisions, request.seconds)
    if request.kernels:
        from .kernels import time_kernels

        report.kernels = time_kernels(request.seconds / 4)
    record = {
        **{name: getattr(detector, name) for name in ("family", "backend", "precision", "device")},
        "image": str(request.image or "simulated"),
        "image_hw": size,
        "canvas_hw": canvas,
        **{name: getattr(settings, name) for name in ("steps", "boxes", "ensemble")},
        "machine": machine.describe(),
        "provenance": Provenance.record(request.command, detector.bundle, detector.backend).to_json(),
        **asdict(report),
    }
    return Result(report, record)
