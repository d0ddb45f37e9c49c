"""From the names on a command line to files and cameras."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import DiffdetError
from .addresses import is_address, public_name, without_passwords

IMAGES = (".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
VIDEOS = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
)
CAMERA = "camera:"
_OWN_PICTURE = re.compile(r"(.*)\.detections\.(?:jpg|mp4)", re.DOTALL)

log = logging.getLogger(__name__)


def is_camera(name: str) -> bool:
    """Whether it names a camera or a network stream, and so no file."""
    return name.startswith(CAMERA) or is_address(name)


def camera_name(source: str) -> str:
    """For messages and results: without any password."""
    return public_name(source) if is_address(source) else without_passwords(source)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS


def is_own_picture(path: Path) -> bool:
    """Whether it is named as `detect` names the pictures that it draws on, wherever it has been copied since."""
    match = _OWN_PICTURE.fullmatch(path.name)
    if not match:
        return False
    original = Path(match[1])
    return original.suffix.lower() in (*IMAGES, *VIDEOS) or re.fullmatch(r"camera-\d+", original.name) is not None


def listing(folder: Path, suffixes: Sequence[str] = IMAGES) -> list[Path]:
    """The files of these kinds directly inside `folder`, by name, without hidden ones and diffdet's pictures."""
    return sorted(p for p in folder.iterdir() if _wanted(p, suffixes))


def _wanted(path: Path, suffixes: Sequence[str]) -> bool:
    if path.suffix.lower() not in suffixes or path.name.startswith("."):
        return False
    return not is_own_picture(path) and not path.is_dir()


def absolute(path: Path) -> Path:
    """Unlike `resolve`, this leaves links their own names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def expand(names: Sequence[str], suffixes: Sequence[str] = IMAGES) -> list[Path]:
    """The files that files, folders and glob patterns stand for, each once."""
    found: dict[Path, Path] = {}
    for name in names:
        source = Path(name)
        if os.path.exists(name):  # noqa: PTH110  pathlib raises for a name that is too long
            paths = listing(source, suffixes) if source.is_dir() else [source]
        elif glob.escape(name) == name:
            raise DiffdetError(f"{name} does not exist; check the path")
        else:
            paths = sorted(p for p in map(Path, glob.glob(name, recursive=True)) if _wanted(p, suffixes))  # noqa: PTH207
        if not paths:
            raise DiffdetError(f"{name} holds no images; name {' '.join(suffixes)} files, or use ** for subfolders")
        found.update({absolute(path): path for path in paths})
    inputs = [path for path in found.values() if not is_own_picture(path)]  # a shell's glob names them too
    if found and not inputs:
        raise DiffdetError(f"{names[0]} is a picture that diffdet drew on; name the original")
    if len(inputs) < len(found):
        log.info("passing over %d pictures that diffdet drew on", len(found) - len(inputs))
    return inputs
