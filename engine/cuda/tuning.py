"""Whether to use the fused kernel on this GPU. It must pass the probe, and make a frame faster."""

import logging
import os
import statistics
import time
from collections.abc import Callable

from ...data.simulation import radar_scene
from ...errors import DiffdetError
from ...geometry.resize import Resize
from ..backends.interface import Graphs
from ..bundle import Manifest
from ..sampling import Job
from ..settings import Settings
from .device import Device
from .frames import Frame
from .transfers import Transfers

log = logging.getLogger(__name__)
_TIMED_FRAMES = 21


def fusing_is_allowed() -> bool:
    return os.environ.get("DIFFDET_FUSED") != "0"


def typical_job(manifest: Manifest, most_boxes: int, largest_side: int) -> Job:
    """One tile at the bundle's defaults, within these limits."""
    side = min(manifest.resize.tile_side, largest_side)
    settings = Settings.of(manifest, {"boxes": min(manifest.boxes, most_boxes)})
    return Job([radar_scene(side, side)[0]], settings.with_resize(Resize(side, side)))


def frame_milliseconds(device: Device, graphs: Graphs, job: Job) -> float:
    """The median time of the job's captured frame, without its transfers."""
    frame, transfers = Frame(device, graphs, job.shape), Transfers(device)
    sampling, durations = frame.load(job, transfers, transfers.slot_for(frame)), []
    for _ in range(_TIMED_FRAMES):
        start = time.perf_counter()
        frame.run_whole(sampling, job.settings)
        device.synchronize()
        durations.append(time.perf_counter() - start)
    frame.close()
    return 1000 * statistics.median(durations)


def fused_is_better(check_fused: Callable[[], object], milliseconds: Callable[[bool], float]) -> bool:
    """`check_fused` runs the probe with the fused kernel, and `milliseconds` times a frame with or without it."""
    try:
        check_fused()
    except DiffdetError as error:
        log.warning("not using the fused kernel: %s", str(error).partition(";")[0])
        return False
    fused, unfused = milliseconds(True), milliseconds(False)
    choice = "using" if fused < unfused else "not using"
    log.info("%s the fused kernel: a frame takes %.2f ms with it and %.2f ms without", choice, fused, unfused)
    return fused < unfused
