"""Write a video's results: a line of JSON for each frame, a CSV table, and the annotated video."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from . import tables
from .drawing import annotate
from .files import write_errors
from .levels import levels_record
from .results import FrameResult

if TYPE_CHECKING:
    from .video import Video

SUFFIXES = {"json": ".jsonl", "picture": ".detections.mp4", "csv": ".csv"}
AddFrame = Callable[[FrameResult], None]
"""A function that takes the result of a video's next frame."""
OpenRecording = Callable[["Video"], AbstractContextManager[AddFrame]]
"""A function that starts recording a video's results. Leaving its context finishes the recording."""


def _json_record(result: FrameResult) -> dict[str, object]:
    frame = result.frame
    record: dict[str, object] = {"frame": frame.number, "time": round(frame.time, 6)}
    if frame.received is not None:
        record["received"] = datetime.fromtimestamp(frame.received, timezone.utc).isoformat(timespec="milliseconds")
    record.update(steps=result.steps, late=result.late, **levels_record(frame.levels))
    return {**record, "detections": result.detections.to_records()}


@contextmanager
def record_to(video: "Video", paths: Mapping[str, Path]) -> Iterator[AddFrame]:
    """Yield a function that appends each frame's result to the files at `paths`, which are keyed by format."""
    from .video import video_writer  # loading FFmpeg would slow every run without video

    with ExitStack() as stack:
        json_file = csv_file = add_picture = None
        if "json" in paths:
            json_file = stack.enter_context(paths["json"].open("w", buffering=1, encoding="utf-8"))
        if "csv" in paths:
            csv_file = stack.enter_context(paths["csv"].open("w", buffering=1, encoding="utf-8", newline=""))
            csv_file.write(tables.HEADER)
        if "picture" in paths:
            add_picture = stack.enter_context(video_writer(paths["picture"], video.rate, video.live))

        def add_frame(result: FrameResult) -> None:
            if json_file:
                json_file.write(json.dumps(_json_record(result)) + "\n")
            if csv_file:
                csv_file.write(tables.csv_lines(tables.frame_rows(video.name, result)))
            if add_picture:
                add_picture(annotate(result.frame.pixels, result.detections), result.frame.time)

        yield add_frame


@contextmanager
def camera_recording(camera: "Video", folder: Path, formats: Sequence[str]) -> Iterator[AddFrame]:
    """Record a camera's results under the first free name `camera-N` in `folder`.

    They cannot be computed again, so they go straight to their files instead of to drafts.
    """
    with write_errors(camera.name):
        folder.mkdir(parents=True, exist_ok=True)
        with record_to(camera, _create_numbered_files(folder, formats)) as add_frame:
            yield add_frame


def _create_numbered_files(folder: Path, formats: Sequence[str]) -> dict[str, Path]:
    """Create empty files under the first free name `camera-N`, and return their paths by format."""
    number = 0
    while True:
        number += 1
        paths = {name: folder / f"camera-{number}{suffix}" for name, suffix in SUFFIXES.items()}
        if any(path.exists() for path in paths.values()):
            continue
        try:
            for name in sorted(formats):
                paths[name].touch(exist_ok=False)
        except FileExistsError:  # another run was faster
            continue
        return {name: paths[name] for name in formats}
