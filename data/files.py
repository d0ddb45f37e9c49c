"""Reads with a limit of size, and writes that either finish or leave nothing behind."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import DiffdetError

MAX_TEXT_BYTES = 64 << 20


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    if path.stat().st_size > limit:
        raise DiffdetError(f"{path} is over {limit >> 20} MB; check that it is the right file")
    return path.read_bytes()


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DiffdetError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def scratch_near(target: Path) -> Iterator[Path]:
    """A temporary folder in the nearest one that exists, which is on the target's file system."""
    with tempfile.TemporaryDirectory(prefix=".diffdet-", dir=_existing_parent(target.resolve())) as scratch:
        yield Path(scratch)


@contextmanager
def staged(target: Path, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `target` on success.

    A file replaces a file. A folder replaces only an empty folder, unless `replace_folder` is set.
    """
    target = target.resolve()
    with scratch_near(target) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        former = Path(scratch, f"{target.name}.former")
        try:
            if replace_folder and target.exists():
                target.rename(former)
            draft.replace(target)
        finally:
            if former.exists() and not target.exists():
                former.rename(target)


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a file that cannot be written, before any long work is spent on its content."""
    if any(path.resolve() == source.resolve() for source in inputs):
        raise DiffdetError(f"{path} is an input and would be overwritten; choose another place")
    home = _existing_parent(path.resolve())
    if path.is_dir() or not home.is_dir() or not os.access(home, os.W_OK):
        raise DiffdetError(f"cannot write the file {path}; choose another place")


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def user_cache() -> Path:
    """Where things that can be made again are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "diffdet")
