"""Turn the names on a command line into files and cameras."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DiffdetError, plural
from .addresses import is_address, public_name, without_passwords

IMAGE_SUFFIXES = (".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
)
CAMERA_PREFIX = "camera:"
_ANNOTATED_NAME = re.compile(r"(.*)\.detections\.(?:jpg|mp4)", re.DOTALL)

log = logging.getLogger(__name__)


def is_camera(name: str) -> bool:
    """Return whether the name is that of a camera or a network stream, rather than a file."""
    return name.startswith(CAMERA_PREFIX) or is_address(name)


def camera_name(source: str) -> str:
    """Return the name of a camera or stream without any password, for messages and results."""
    return public_name(source) if is_address(source) else without_passwords(source)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_annotated_picture(path: Path) -> bool:
    """Return whether the file is named like an annotated picture or video from `detect`, in whichever folder."""
    match = _ANNOTATED_NAME.fullmatch(path.name)
    if not match:
        return False
    original = Path(match[1])
    return (
        original.suffix.lower() in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
        or re.fullmatch(r"camera-\d+", original.name) is not None
    )


def list_files(folder: Path, suffixes: Sequence[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the sorted files with these suffixes directly in `folder`, except hidden files and annotated pictures."""
    return sorted(path for path in folder.iterdir() if _is_input(path, suffixes))


def _is_input(path: Path, suffixes: Sequence[str]) -> bool:
    if path.suffix.lower() not in suffixes or path.name.startswith("."):
        return False
    return not is_annotated_picture(path) and not path.is_dir()


def absolute(path: Path) -> Path:
    """Return the absolute path. Unlike `Path.resolve`, this does not follow links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _matching_files(name: str, suffixes: Sequence[str]) -> list[Path]:
    """Return the files that one file name, folder or glob pattern stands for."""
    if os.path.exists(name):  # noqa: PTH110  pathlib raises for a name that is too long
        path = Path(name)
        return list_files(path, suffixes) if path.is_dir() else [path]
    if glob.escape(name) == name:
        raise DiffdetError(f"{name} does not exist; check the path")
    matches = map(Path, glob.glob(name, recursive=True))  # noqa: PTH207
    return sorted(path for path in matches if _is_input(path, suffixes))


def find_files(names: Sequence[str], suffixes: Sequence[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files that file names, folders and glob patterns stand for, each once."""
    files: dict[Path, Path] = {}  # by absolute path
    for name in names:
        paths = _matching_files(name, suffixes)
        if not paths:
            raise DiffdetError(
                f"{name} holds no images (looked for {' '.join(suffixes)}); "
                "check the path, or use a pattern with ** to search subfolders"
            )
        files.update({absolute(path): path for path in paths})
    inputs = [path for path in files.values() if not is_annotated_picture(path)]  # a shell's glob names them too
    if files and not inputs:
        raise DiffdetError(f"{names[0]} is a picture that diffdet drew on; name the original")
    if len(inputs) < len(files):
        log.info("skipping %s that diffdet drew on", plural(len(files) - len(inputs), "picture"))
    return inputs


class Sources(NamedTuple):
    """The inputs of `diffdet detect`."""

    files: list[Path]
    """Images and video files."""
    cameras: list[str]
    """Cameras and network streams. These may hold passwords; print only their `camera_name`."""

    @property
    def video_names(self) -> list[str]:
        """The names of the cameras and video files, for messages."""
        return [camera_name(camera) for camera in self.cameras] + [str(path) for path in self.files if is_video(path)]


def find_sources(names: Sequence[str]) -> Sources:
    """Separate the cameras from the other names, and find the image and video files that those stand for."""
    files = find_files([name for name in names if not is_camera(name)], (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES))
    return Sources(files, [name for name in names if is_camera(name)])
