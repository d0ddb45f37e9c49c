"""From the names on a command line to files and cameras."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import DiffdetError

IMAGES = (".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
VIDEOS = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv")
CAMERA = "camera:"


def listing(folder: Path, suffixes: Sequence[str] = IMAGES) -> list[Path]:
    """The files of these kinds directly inside `folder`, by name, without hidden ones."""
    return sorted(p for p in folder.iterdir() if _wanted(p, suffixes))


def _wanted(path: Path, suffixes: Sequence[str]) -> bool:
    return path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()


def absolute(path: Path) -> Path:
    """Unlike `resolve`, this leaves links their own names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def expand(names: Sequence[str], suffixes: Sequence[str] = IMAGES) -> list[Path]:
    """The files that files, folders and glob patterns stand for, each once."""
    found: dict[Path, Path] = {}
    for name in names:
        if (source := Path(name)).exists():
            paths = listing(source, suffixes) if source.is_dir() else [source]
        elif glob.escape(name) == name:
            raise DiffdetError(f"{name} does not exist; check the path")
        else:
            paths = sorted(p for p in map(Path, glob.glob(name, recursive=True)) if _wanted(p, suffixes))  # noqa: PTH207
        if not paths:
            raise DiffdetError(f"{name} holds no images; name {' '.join(suffixes)} files, or use ** for subfolders")
        found.update({absolute(path): path for path in paths})
    return list(found.values())
