"""A video's results: a line of JSON for each frame, a table, and the film with its boxes."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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

ENDINGS = {"json": ".jsonl", "picture": ".detections.mp4", "csv": ".csv"}
AddFrame = Callable[[FrameResult], None]


def _record(result: FrameResult) -> dict[str, object]:
    frame = result.frame
    record: dict[str, object] = {"frame": frame.number, "time": round(frame.time, 6)}
    if frame.received is not None:
        record["received"] = datetime.fromtimestamp(frame.received, timezone.utc).isoformat(timespec="milliseconds")
    record.update(steps=result.steps, late=result.late, **levels_record(frame.levels))
    return {**record, "detections": result.detections.to_records()}


@contextmanager
def recording(video: "Video", paths: Mapping[str, Path]) -> Iterator[AddFrame]:
    """What writes each frame's results straight to these files."""
    from .video import video_writer  # loading FFmpeg would slow every run without video

    with ExitStack() as stack:
        lines = table = film = None
        if "json" in paths:
            lines = stack.enter_context(paths["json"].open("w", buffering=1, encoding="utf-8"))
        if "csv" in paths:
            table = stack.enter_context(paths["csv"].open("w", buffering=1, encoding="utf-8", newline=""))
            table.write(tables.HEADER)
        if "picture" in paths:
            film = stack.enter_context(video_writer(paths["picture"], video.rate, video.live))

        def add(result: FrameResult) -> None:
            if lines:
                lines.write(json.dumps(_record(result)) + "\n")
            if table:
                table.write(tables.csv_lines(tables.frame_rows(video.name, result)))
            if film:
                film(annotate(result.frame.pixels, result.detections), result.frame.time)

        yield add


@contextmanager
def camera_recording(camera: "Video", folder: Path, kinds: Sequence[str]) -> Iterator[AddFrame]:
    """A camera's results cannot be made again, so they have no draft, and take the first free number."""
    with write_errors(camera.name):
        folder.mkdir(parents=True, exist_ok=True)
        with recording(camera, _claim_number(folder, kinds)) as add:
            yield add


def _claim_number(folder: Path, kinds: Sequence[str]) -> dict[str, Path]:
    for number in itertools.count(1):
        paths = {kind: folder / f"camera-{number}{ending}" for kind, ending in ENDINGS.items()}
        if any(path.exists() for path in paths.values()):
            continue
        try:
            for kind in sorted(kinds):
                paths[kind].touch(exist_ok=False)
        except FileExistsError:  # another run was faster
            continue
        return {kind: paths[kind] for kind in kinds}
    raise AssertionError
