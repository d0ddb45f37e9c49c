"""Files that list class names."""

import json
from pathlib import Path

from ..errors import DiffdetError, first_line

MAX_BYTES = 2 << 30  # LVIS's training annotations are 1.1 GB


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name a line, or the categories of a COCO or LVIS `.json` file in the order of their ids."""
    if path.stat().st_size > MAX_BYTES:
        raise DiffdetError(f"{path} is over {MAX_BYTES >> 30} GB; list the class names in a text file")
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            names = [str(c["name"]) for c in sorted(json.loads(text)["categories"], key=lambda c: c["id"])]
        else:
            names = [line.strip() for line in text.splitlines() if line.strip()]
    except (KeyError, TypeError, ValueError) as error:
        raise DiffdetError(
            f"cannot read class names from {path} ({first_line(error)}); list one a line, in UTF-8"
        ) from error
    if not names or len(set(names)) < len(names):
        raise DiffdetError(f"{path} {'repeats a name' if names else 'is empty'}; list each class once")
    return tuple(names)
