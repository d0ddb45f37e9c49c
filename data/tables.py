"""Detections as CSV. Images and video have the same columns, so their files can be joined."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import installed
from .formats import GROUND, ground_records
from .results import NO_ID, Detections, FrameResult

BOX = ("cx", "cy", "w", "h", "angle")
COLUMNS = ("image", "frame", "time", "steps", "id", "class", "score", *BOX, *GROUND)
HEADER = ",".join(COLUMNS) + "\r\n"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
Row = dict[str, object]


def rows(name: str, found: Detections) -> Iterator[Row]:
    for one in found:
        box = dict(zip(BOX, one.box.astype(float).round(5).tolist(), strict=True))
        yield {
            "image": name,
            "id": None if one.id == NO_ID else one.id,
            "class": one.name,
            "score": round(one.score, 5),
            **box,
        }


def frame_rows(name: str, result: FrameResult) -> Iterator[Row]:
    about = {"frame": result.frame.number, "time": round(result.frame.time, 6), "steps": result.steps}
    return ({**row, **about} for row in rows(name, result.detections))


def image_rows(path: Path, found: Detections) -> Iterable[Row]:
    """With the measures on the ground, if the file has a georeference."""
    if len(found) and installed("rasterio"):
        from .maps import NoGeoreferenceError

        with suppress(NoGeoreferenceError):
            _, measures = ground_records(path, found)
            return [{**row, **own} for row, own in zip(rows(str(path), found), measures, strict=True)]
    return rows(str(path), found)


def _cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return "'" + value
    return value


def csv_lines(table: Iterable[Mapping[str, object]]) -> str:
    """Without the header. The bytes of a name that is not UTF-8 become escapes."""
    text = io.StringIO()
    csv.writer(text).writerows([_cell(row.get(name)) for name in COLUMNS] for row in table)
    return text.getvalue().encode(errors="backslashreplace").decode()
