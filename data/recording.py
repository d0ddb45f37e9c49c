"""A video's results: a line of JSON for each frame, and the film with its boxes."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .drawing import annotate
from .files import write_errors
from .levels import levels_record
from .results import Detections

if TYPE_CHECKING:
    from .video import Frame, Video

ENDINGS = {"json": ".jsonl", "picture": ".detections.mp4"}
AddFrame = Callable[["Frame", Detections], None]


@contextmanager
def recording(video: "Video", paths: Mapping[str, Path]) -> Iterator[AddFrame]:
    """What writes each frame's results straight to these files."""
    from .video import video_writer  # loading FFmpeg would slow every run without video

    with ExitStack() as stack:
        lines = film = None
        if "json" in paths:
            lines = stack.enter_context(paths["json"].open("w", buffering=1, encoding="utf-8"))
        if "picture" in paths:
            film = stack.enter_context(video_writer(paths["picture"], video.rate, video.live))

        def add(frame: "Frame", found: Detections) -> None:
            if lines:
                about = {"frame": frame.number, "time": round(frame.time, 6), **levels_record(frame.levels)}
                lines.write(json.dumps({**about, "detections": found.to_records()}) + "\n")
            if film:
                film(annotate(frame.pixels, found), frame.time)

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
