"""What `diffdet detect` prints without --out."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ..data import tables
from ..data.progress import progress_hidden
from ..data.results import Detections
from .options import printable

if TYPE_CHECKING:
    from ..data.recording import AddFrame
    from ..data.video import Video

_USUAL = {"image": "", "class": "", "score": ".3f", "cx": ".1f", "cy": ".1f", "w": ".1f", "h": ".1f", "angle": ".4f"}
_OF_FRAMES = {"time": ".3f", "steps": "", "id": ""}


class Printer:
    """A table with tabs, to which `detailed` adds each frame's time and steps and each object's id; or CSV."""

    def __init__(self, as_csv: bool, detailed: bool) -> None:
        self._as_csv = as_csv
        self._columns = {**_USUAL, **_OF_FRAMES} if detailed else _USUAL
        self._has_header = as_csv
        if as_csv:
            sys.stdout.write(tables.HEADER)

    def image(self, path: Path, _: object, found: Detections) -> None:
        self._print(tables.image_rows(path, found) if self._as_csv else tables.rows(str(path), found))

    def frames(self, video: "Video") -> "AbstractContextManager[AddFrame]":
        return nullcontext(lambda result: self._print(tables.frame_rows(video.name, result)))

    def _line(self, row: tables.Row) -> str:
        if "frame" in row:
            row = {**row, "image": f"{row['image']}#{row['frame']}"}
        fields = ("" if row.get(name) is None else format(row[name], form) for name, form in self._columns.items())
        return "\t".join(map(printable, fields)) + "\n"

    def _print(self, rows: Iterable[tables.Row]) -> None:
        text = tables.csv_lines(rows) if self._as_csv else "".join(map(self._line, rows))
        with progress_hidden():
            if text and not self._has_header:
                # In a pipe, every line of the table is a detection.
                print(*self._columns, sep="\t", file=sys.stdout if sys.stdout.isatty() else sys.stderr)
                self._has_header = True
            print(text, end="", flush=True)
