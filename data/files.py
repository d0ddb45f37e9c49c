"""Writes that either finish or leave nothing behind."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import DiffdetError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `target` on success.

    A file replaces a file. A folder replaces only an empty folder.
    """
    target = target.resolve()
    # The nearest folder that exists is on the target's file system, and a failure creates none.
    home = _existing_parent(target)
    with tempfile.TemporaryDirectory(prefix=".diffdet-", dir=home) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode())


def check_writable(path: Path) -> None:
    """Refuse a file that cannot be written, before any long work is spent on its content."""
    home = _existing_parent(path.resolve())
    if path.is_dir() or not home.is_dir() or not os.access(home, os.W_OK):
        raise DiffdetError(f"cannot write the file {path}; choose another place")


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def user_cache() -> Path:
    """Where things that can be made again are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "diffdet")
