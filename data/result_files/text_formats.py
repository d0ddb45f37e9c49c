"""Reads result files with one detection on each line: DOTA's, YOLO's and diffdet's CSV."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...errors import DiffdetError, plural
from ...geometry.boxes import corners
from ..files import read_text
from ..labels.fields import errors_at, parse_class_name
from ..labels.text import CLASS_COLUMN, read_rows
from ..labels.yolo import CENTRE_COLUMNS, NORMALISED_RANGE
from ..tables import BOX_COLUMNS
from .table import MAX_BYTES, Table, number_rows, upright_corners

DOTA_NAME = re.compile(r"task([12])_(.+)\.txt", re.IGNORECASE)

_SCORE_COLUMN = r"(score|conf(idence)?)"
_DOTA_HEADER = re.compile(rf"(img|image|file)\w* {_SCORE_COLUMN}(( x\d y\d){{4}}| xmin ymin xmax ymax)")
_YOLO_HEADER = re.compile(rf"{CLASS_COLUMN}({CENTRE_COLUMNS}|( x\d y\d){{4}}) {_SCORE_COLUMN}")
_YOLO_LINE = "'class cx cy w h score' or 'class x1 y1 x2 y2 x3 y3 x4 y4 score'"
_CSV_COLUMNS = ("image", "class", "score", *BOX_COLUMNS)
_FORMULA_GUARD = re.compile(r"^'(?=[=+\-@])")  # `detect` puts it before a name that a spreadsheet would run


def read_dota(path: Path) -> Table:
    """Read `Task1_CLASS.txt`, of oriented boxes, or `Task2_CLASS.txt`, of upright ones."""
    ((task, name),) = DOTA_NAME.findall(path.name)
    layout = "image score " + ("x1 y1 x2 y2 x3 y3 x4 y4" if task == "1" else "xmin ymin xmax ymax")
    width = len(layout.split()) - 1
    images, locations, fields = [], [], []
    for row in read_rows(path, _DOTA_HEADER, MAX_BYTES):
        if len(row.fields) <= width:
            raise DiffdetError(f"{row.location} has {plural(len(row.fields), 'field')}; write it as '{layout}'")
        images.append(" ".join(row.fields[:-width]))
        fields.append(row.fields[-width:])
        locations.append(row.location)
    values = number_rows(fields, width, lambda index: locations[index])
    outlines = values[:, 1:].reshape(-1, 4, 2) if task == "1" else upright_corners(values[:, 1:])
    return Table(path, images, [name] * len(images), values[:, 0], outlines, sole_class=name)


def read_yolo(path: Path, image: str, class_ids: Mapping[int, str]) -> Table:
    """Read one image's upright or oriented boxes, as Ultralytics writes them with `save_txt` and `save_conf`."""
    lines = list(read_rows(path, _YOLO_HEADER, MAX_BYTES))
    width = len(lines[0].fields) if lines else 6
    for row in lines:
        if len(row.fields) in (5, 9):
            raise DiffdetError(
                f"{row.location} has no score, and AP needs one. Save the results with scores: "
                "save_conf=True in Ultralytics, or --format json in 'diffdet detect'"
            )
        if len(row.fields) != width or width not in (6, 10):
            raise DiffdetError(
                f"{row.location} has {plural(len(row.fields), 'field')}; write every line as {_YOLO_LINE}"
            )
    score_first = [[row.fields[-1], *row.fields[:-1]] for row in lines]
    values = number_rows(score_first, width, lambda index: lines[index].location)
    scores, labels, coordinates = values[:, 0], values[:, 1], values[:, 2:]
    faults = {
        "its class is not a whole number": labels % 1 != 0,
        # A large turned box may have a corner far outside the image, but not all four.
        "its coordinates are not fractions of the image's size, from 0 to 1": coordinates.min(1) > NORMALISED_RANGE[1],
    }
    if width == 6:
        faults["its box is not in fractions of the image's size, from 0 to 1"] = (
            coordinates[:, :2].max(1) > NORMALISED_RANGE[1]
        )
        centres, half_sides = coordinates[:, :2], coordinates[:, 2:] / 2
        coordinates = upright_corners(np.hstack([centres - half_sides, centres + half_sides]))
    for fault, faulty in faults.items():
        if faulty.any():
            raise DiffdetError(f"{lines[faulty.argmax()].location}: {fault}; write it as {_YOLO_LINE}")
    classes, outlines = labels.astype(int).tolist(), coordinates.reshape(-1, 4, 2)
    return Table(path, [image] * len(lines), classes, scores, outlines, normalised=True, class_ids=class_ids)


def read_csv(path: Path) -> Table:
    """Read the CSV of `diffdet detect`, also after a spreadsheet has saved it or several have been joined."""
    text = read_text(path, MAX_BYTES)
    header = re.search(r'(?im)^(?:.*[,;\t|])?[" ]*score[" ]*([,;\t|]).*', text)
    delimiter = header[1] if header else ","
    start = header.start() if header else 0
    reader = csv.reader(io.StringIO(text[start:], newline=""), delimiter=delimiter, skipinitialspace=True)
    lines_before = text.count("\n", 0, start)
    images, classes, locations, fields = [], [], [], []
    try:
        titles = [cell.strip().lower() for cell in next(reader, [])]
        if not set(_CSV_COLUMNS) <= set(titles):
            raise DiffdetError(f"{path} needs a header with the columns {', '.join(_CSV_COLUMNS)}, as detect writes")
        columns = [titles.index(name) for name in _CSV_COLUMNS]
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or [cell.lower() for cell in cells] == titles:
                continue
            locations.append(f"{path}, line {lines_before + reader.line_num}")
            with errors_at(locations[-1]):
                if len(cells) <= max(columns) or any(cells[len(titles) :]):
                    raise ValueError(f"it has {plural(len(cells), 'field')}, and the header {len(titles)}")
                image, name, *values = (cells[column] for column in columns)
                name = parse_class_name(name)
            images.append(_FORMULA_GUARD.sub("", image))
            classes.append(_FORMULA_GUARD.sub("", name))
            fields.append([value.replace(",", ".") for value in values])
    except csv.Error as error:
        raise DiffdetError(f"{path} is not CSV ({error}); check that it is the right file") from None
    table = number_rows(fields, 6, lambda index: locations[index])
    return Table(path, images, classes, table[:, 0], corners(table[:, 1:]))
