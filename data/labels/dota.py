"""Reads DOTA's label files: four corners in pixels, a class and a difficult flag on each line."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import plural
from .annotation import Annotation
from .fields import errors_at, parse_difficult, parse_points
from .text import CLASS_COLUMN, NUMBER, Row, read_rows

FOLDERS = ("labeltxt", "annfiles")

_HEADER = re.compile(
    rf"'?(imagesource|gsd|acquisition dates?)'? ?:.*|x1 y1 x2 y2 x3 y3 x4 y4 {CLASS_COLUMN}( difficult\w*)?"
)
_REMEDY = "write it as 'x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]', or start it with # if it is a comment"


def can_read(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def starts_with_object(path: Path) -> bool:
    """Return whether the first line is a DOTA object: eight numbers, then a word. YOLO's lines have no words."""
    first = next(read_rows(path, _HEADER), None)
    if first is None or len(first.fields) < 9:
        return False
    return all(map(NUMBER.fullmatch, first.fields[:8])) and not NUMBER.fullmatch(first.fields[8])


def _class_and_flag(row: Row) -> tuple[str, bool]:
    """Return a line's class and whether it is difficult.

    A class may have several words, as long as none of them could be another column.
    """
    words, difficult = row.fields[8:], False
    if re.fullmatch(r"-?\d*\.\d+", words[0]):
        raise ValueError(f"the class is the number {words[0]} (YOLO labels need a YAML file or classes.txt)")
    if len(words) > 1 and (NUMBER.fullmatch(words[-1]) or words[-1].lower() in ("true", "false", "nan")):
        difficult = parse_difficult(words.pop())
    name = " ".join(words)
    if len(words) > 1:
        numeric = [word for word in words if NUMBER.fullmatch(word)]
        model_number = numeric == words[-1:] and words[-1].isdecimal() and int(words[-1]) > 2  # "Boeing 737"
        if (numeric and not model_number) or name not in re.sub(" +", " ", row.line):
            raise ValueError(f"{name!r:.60} may be a class or several columns (join a class's words with '-')")
    return name, difficult


def read(path: Path, shape: Sequence[int]) -> list[Annotation]:
    annotations = []
    for row in read_rows(path, _HEADER):
        with errors_at(row.location, _REMEDY):
            if len(row.fields) < 9:
                numeric = all(map(NUMBER.fullmatch, row.fields))
                hint = " (YOLO labels need a YAML file or classes.txt)" if numeric else ""
                raise ValueError(f"it has {plural(len(row.fields), 'field')}{hint}")
            outline = parse_points(row.fields[:8])
            name, difficult = _class_and_flag(row)
            annotations.append(Annotation(row.location, name, difficult, outline=outline))
    return annotations
