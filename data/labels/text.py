"""What label files with one object a line share: separators, comments and headers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..files import MAX_TEXT_BYTES, read_text

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
CLASS_COLUMN = r"(class|category|label|name)([_-]?(id|index|name))?"

_FIELD = re.compile(r'[^\s,;"|]+')
# Five numbers, perhaps after a name, with no comma between them: any within them is decimal. Four could be x,y pairs.
_DECIMAL_COMMAS = re.compile(r'[\s"]*([^\s,;"|]+[\s;"|]+)?([-+]?\d+(,\d+)?([\s;"|]+|$)){5}')


class Row(NamedTuple):
    place: str
    fields: list[str]
    line: str


def rows(path: Path, header: re.Pattern[str], limit: int = MAX_TEXT_BYTES) -> Iterator[Row]:
    """Every line but blank ones, comments, and the `header` lines before the first object."""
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
