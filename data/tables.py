"""Detections as CSV. Images and video have the same columns, so their files can be concatenated."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import installed
from .formats import GROUND_FIELDS, ground_records
from .results import NO_ID, Detections, FrameResult

BOX_COLUMNS = ("cx", "cy", "w", "h", "angle")
COLUMNS = ("image", "frame", "time", "steps", "id", "class", "score", *BOX_COLUMNS, *GROUND_FIELDS)
HEADER = ",".join(COLUMNS) + "\r\n"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
Row = dict[str, object]


def detection_rows(name: str, detections: Detections) -> Iterator[Row]:
    """Yield a row for each detection in the image or video called `name`."""
    for detection in detections:
        box = dict(zip(BOX_COLUMNS, detection.box.astype(float).round(5).tolist(), strict=True))
        yield {
            "image": name,
            "id": None if detection.id == NO_ID else detection.id,
            "class": detection.name,
            "score": round(detection.score, 5),
            **box,
        }


def frame_rows(name: str, result: FrameResult) -> Iterator[Row]:
    """Return a row for each detection in a frame, with the frame's number, time and steps."""
    frame_fields = {"frame": result.frame.number, "time": round(result.frame.time, 6), "steps": result.steps}
    return ({**row, **frame_fields} for row in detection_rows(name, result.detections))


def image_rows(path: Path, detections: Detections) -> Iterable[Row]:
    """Return a row for each detection, with its measurements on the ground if the file has a georeference."""
    if len(detections) and installed("rasterio"):
        from .maps import NoGeoreferenceError

        with suppress(NoGeoreferenceError):
            _, records = ground_records(path, detections)
            return [
                {**row, **ground} for row, ground in zip(detection_rows(str(path), detections), records, strict=True)
            ]
    return detection_rows(str(path), detections)


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return "'" + value
    return value


def csv_lines(table: Iterable[Mapping[str, object]]) -> str:
    """Return the rows as CSV without a header. The bytes of a name that is not UTF-8 become escapes."""
    text = io.StringIO()
    csv.writer(text).writerows([_escape_formula(row.get(name)) for name in COLUMNS] for row in table)
    return text.getvalue().encode(errors="backslashreplace").decode()
