"""Files that list class names."""

from pathlib import Path

from ...errors import DiffdetError
from ..files import read_text
from .coco import Coco


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name a line, or the categories of a COCO or LVIS `.json` file in the order of their ids."""
    if path.suffix.lower() == ".json":
        names = list(Coco(path).classes.values())
    else:
        names = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if not names or len(set(names)) < len(names):
        raise DiffdetError(f"{path} {'repeats a name' if names else 'is empty'}; list each class once")
    return tuple(names)
