"""Decides whether to use the fused kernel on this GPU. It must pass the probe, and make a frame faster."""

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
from .frames import CapturedFrame
from .transfers import Transfers

log = logging.getLogger(__name__)
_TIMED_FRAMES = 21


def fusing_is_allowed() -> bool:
    """Return False if the user has switched the fused kernel off."""
    return os.environ.get("DIFFDET_FUSED") != "0"


def typical_job(manifest: Manifest, max_boxes: int, max_side: int) -> Job:
    """Return a job to time: one simulated tile at the bundle's defaults, within these limits."""
    side = min(manifest.resize.tile_side, max_side)
    settings = Settings.of(manifest, {"boxes": min(manifest.boxes, max_boxes)})
    return Job([radar_scene(side, side)[0]], settings.with_resize(Resize(side, side)))


def frame_milliseconds(device: Device, graphs: Graphs, job: Job) -> float:
    """Return the median time of the job's captured frame, without its uploads and downloads."""
    frame = CapturedFrame(device, graphs, job.shape)
    transfers = Transfers(device)
    buffers = frame.load(job, transfers, transfers.acquire_staging(frame))
    durations = []
    for _ in range(_TIMED_FRAMES):
        start = time.perf_counter()
        frame.run_whole(buffers, job.settings)
        device.synchronize()
        durations.append(time.perf_counter() - start)
    frame.close()
    return 1000 * statistics.median(durations)


def fused_is_better(check_fused: Callable[[], object], milliseconds: Callable[[bool], float]) -> bool:
    """Return whether the fused kernel passes the probe and is faster, and log the outcome.

    `check_fused` runs the probe with the fused kernel. `milliseconds` times a frame with it (True) or without (False).
    """
    try:
        check_fused()
    except DiffdetError as error:
        cause, _, _remedy = str(error).partition(";")
        log.warning("not using the fused kernel: %s", cause)
        return False
    fused, unfused = milliseconds(True), milliseconds(False)
    choice = "using" if fused < unfused else "not using"
    log.info("%s the fused kernel: a frame takes %.2f ms with it and %.2f ms without", choice, fused, unfused)
    return fused < unfused
