"""Reads files that list class names."""

import re
from collections import Counter
from pathlib import Path

from ...errors import DiffdetError
from ..files import read_text
from .coco import Coco


def _listed_names(path: Path) -> list[str]:
    """Return the name on each line. If the lines are numbered 0, 1, 2 and so on, the numbers are dropped."""
    lines = [line.partition(" # ")[0].strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    numbered = [re.fullmatch(rf"{number}[\s:,;]+(.+)", line) for number, line in enumerate(lines)]
    if all(numbered):
        return [match[1] for match in numbered if match]
    return lines


def _category_names(path: Path) -> list[str]:
    """Return a COCO file's category names in the order of their ids.

    Roboflow adds a root category, which may repeat a class's name. A model has an output for it all the same, so it is
    kept as NAME-root.
    """
    coco = Coco(path)
    counts = Counter(coco.classes.values())
    return [f"{name}-root" if key in coco.root_ids and counts[name] > 1 else name for key, name in coco.classes.items()]


def read_class_names(path: Path) -> tuple[str, ...]:
    """Return the class names in a text file, one on each line, or the categories of a COCO or LVIS `.json` file."""
    names = _category_names(path) if path.suffix.lower() == ".json" else _listed_names(path)
    if not names:
        raise DiffdetError(f"{path} is empty; list each class once")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DiffdetError(f"{path} repeats the name {name!r}; list each class once")
    return tuple(names)
