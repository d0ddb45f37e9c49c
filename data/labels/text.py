"""Splits text files with one object on each line into fields, whatever their separators, comments and headers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..files import MAX_TEXT_BYTES, read_text

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
CLASS_COLUMN = r"(class|category|label|name)([_-]?(id|index|name))?"

_FIELD = re.compile(r'[^\s,;"|]+')
# Matches a line that starts with five numbers, perhaps after a name, with no comma between them. A comma within such a
# number must be a decimal comma. Four numbers would not prove it, since they could be four x,y pairs.
_DECIMAL_COMMAS = re.compile(r'[\s"]*([^\s,;"|]+[\s;"|]+)?([-+]?\d+(,\d+)?([\s;"|]+|$)){5}')


class Row(NamedTuple):
    location: str  # the file and the line number, for messages
    fields: list[str]
    line: str


def read_lines(path: Path) -> list[str]:
    """Return a list file's lines, stripped, without blank lines and comments."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def read_rows(path: Path, header: re.Pattern[str], limit: int = MAX_TEXT_BYTES) -> Iterator[Row]:
    """Yield the fields of each line, except blank lines, comments, and `header` lines before the first object."""
    in_header = True
    for number, line in enumerate(read_text(path, limit).splitlines(), 1):
        line = line.partition(" # ")[0]
        if "," in line and _DECIMAL_COMMAS.match(line):
            line = re.sub(r"(?<=\d),(?=\d)", ".", line)
        fields = _FIELD.findall(line)
        if not fields or fields[0].startswith("#"):
            continue
        if in_header and header.fullmatch(" ".join(fields).lower()):
            continue
        in_header = False
        yield Row(f"{path}, line {number}", fields, line)
