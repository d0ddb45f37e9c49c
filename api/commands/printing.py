"""What `diffdet detect` prints: its table of detections, its errors and its summaries."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..data import tables
from ..data.progress import progress_hidden
from ..data.results import Detections
from ..data.scenes import Pixels
from ..data.totals import RunTotals, VideoTotals
from ..errors import DiffdetError, plural
from .options import print_error, printable

if TYPE_CHECKING:
    from ..data.recording import AddFrame
    from ..data.video import Video

log = logging.getLogger(__name__)

# These map each column's name to its format specification.
_COLUMNS = {"image": "", "class": "", "score": ".3f", "cx": ".1f", "cy": ".1f", "w": ".1f", "h": ".1f", "angle": ".4f"}
_FRAME_COLUMNS = {"time": ".3f", "steps": "", "id": ""}


class TablePrinter:
    """Prints a line for each detection, as CSV or with tabs between the fields.

    `frame_columns` adds each frame's time and steps and each object's id, which CSV always has.
    """

    def __init__(self, as_csv: bool, frame_columns: bool) -> None:
        self._as_csv = as_csv
        self._columns = {**_COLUMNS, **_FRAME_COLUMNS} if frame_columns else _COLUMNS
        self._header_printed = as_csv
        if as_csv:
            sys.stdout.write(tables.HEADER)

    def write_image(self, source: Path, image: Pixels, detections: Detections) -> None:
        if self._as_csv:
            self._print(tables.image_rows(source, detections))
        else:
            self._print(tables.detection_rows(str(source), detections))

    @contextmanager
    def open_recording(self, video: "Video") -> "Iterator[AddFrame]":
        yield lambda result: self._print(tables.frame_rows(video.name, result))

    def _line(self, row: tables.Row) -> str:
        if "frame" in row:
            row = {**row, "image": f"{row['image']}#{row['frame']}"}
        fields = ("" if row.get(name) is None else format(row[name], spec) for name, spec in self._columns.items())
        return "\t".join(map(printable, fields)) + "\n"

    def _print(self, rows: Iterable[tables.Row]) -> None:
        text = tables.csv_lines(rows) if self._as_csv else "".join(map(self._line, rows))
        with progress_hidden():
            if text and not self._header_printed:
                # In a pipe the header goes to stderr, so that every line of stdout is a detection.
                print(*self._columns, sep="\t", file=sys.stdout if sys.stdout.isatty() else sys.stderr)
                self._header_printed = True
            print(text, end="", flush=True)


def print_failure(error: DiffdetError) -> None:
    with progress_hidden():
        print_error(error)


def _by_class(counts: Mapping[str, int]) -> str:
    """Return "ship 30, car 3", with the most frequent class first."""
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def print_video_summary(totals: VideoTotals) -> None:
    """Print a video's dropped frames, missed deadlines and distinct objects, as far as they apply."""
    parts = []
    if totals.video.live:
        parts.append(f"{plural(totals.video.dropped, 'frame')} dropped")
    if totals.deadline_ms is not None:
        parts.append(f"{totals.steps / totals.frames:.1f} steps per frame")
        late = f"{plural(totals.late_frames, 'frame')} took over {totals.deadline_ms:g} ms"
        if totals.late_frames:
            late += f", {totals.late_one_step_frames} of them with only one step"
        parts.append(late)
    if totals.tracker:
        parts.append(f"distinct objects: {_by_class(totals.tracker.counts) or 'none'}")
    if parts:
        log.info("%s", printable(f"{totals.video.name}: {plural(totals.frames, 'frame')}; {'; '.join(parts)}"))


def print_run_summary(totals: RunTotals, detector: str) -> None:
    """Print the detections by class, the time and the speed. A run that processed nothing prints nothing."""
    processed = {unit: count for unit, count in (("image", totals.images), ("frame", totals.frames)) if count}
    if not processed:
        return
    inputs = " and ".join(plural(count, unit) for unit, count in processed.items())
    summary = f"{plural(totals.detections.total(), 'detection')} in {inputs}"
    if totals.detections:
        summary += f" ({_by_class(totals.detections)})"
    rate = sum(processed.values()) / totals.seconds
    rounded_rate = f"{rate:.3g}" if rate < 100 else f"{rate:.0f}"
    units = " and ".join(f"{unit}s" for unit in processed)
    summary += f"; {totals.seconds:.2f} s, {rounded_rate} {units} per second ({detector})"
    if totals.failures:
        summary += f"; {plural(totals.failures, 'source')} failed"
    log.info("%s", printable(summary))
