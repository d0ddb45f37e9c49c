"""Read files up to a size limit, and write files so that a failure leaves nothing behind."""

import functools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import DiffdetError

MAX_TEXT_BYTES = 64 << 20
_DRAFT_PREFIX, _DRAFT_LOCK, _DRAFT_CONTENT = ".diffdet-draft-", "lock", "content"
_LOCKING_SECONDS = 60


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Return a file's content, or refuse a file of more than `limit` bytes."""
    if path.stat().st_size > limit:
        raise DiffdetError(f"{path} is over {limit >> 20} MB; check that it is the right file")
    return path.read_bytes()


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a UTF-8 file, without any byte order mark, or refuse one of more than `limit` bytes."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DiffdetError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def scratch_near(target: Path) -> Iterator[Path]:
    """Yield a temporary folder on the target's file system, from which files can be moved to it by renaming.

    If the target is a folder, the temporary one is inside it, because the target may be a mount point. It is locked
    while in use, so that a later run can tell whether a killed run left it behind.
    """
    folder = nearest_folder(target)
    _remove_stale_drafts_once(folder)
    draft = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=folder))
    try:
        with FileLock(draft / _DRAFT_LOCK):
            (draft / _DRAFT_CONTENT).mkdir()
            yield draft / _DRAFT_CONTENT
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_stale_drafts(folder: Path) -> None:
    """Remove the drafts that killed runs left in a folder, or beside it if it did not exist at the time."""
    for draft in [*folder.glob(f"{_DRAFT_PREFIX}*"), *folder.parent.glob(f"{_DRAFT_PREFIX}*")]:
        with suppress(OSError):  # the draft is in use, or belongs to another user
            # The content is made under the lock, so a draft without any may be about to be locked.
            was_locked = (draft / _DRAFT_CONTENT).exists() or time.time() - draft.stat().st_mtime > _LOCKING_SECONDS
            if was_locked and not draft.is_symlink():
                with FileLock(draft / _DRAFT_LOCK, timeout=0):
                    shutil.rmtree(draft)


# Each folder is cleaned once, because listing it for each file written into it would take quadratic time.
_remove_stale_drafts_once = functools.cache(remove_stale_drafts)


def is_empty_folder(folder: Path) -> bool:
    """Return whether a folder is absent or empty, apart from drafts and a fresh file system's `lost+found`."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name == "lost+found" or path.name.startswith(_DRAFT_PREFIX) for path in folder.iterdir())


@contextmanager
def atomic_output(target: Path, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `target` on success.

    A file replaces any existing file; for a path that the user chose, use `ownership.OwnedFiles` instead. A folder
    needs an absent or empty target, unless `replace_folder` is set.
    """
    target = target.resolve()
    with scratch_near(target.parent if replace_folder else target) as scratch:
        draft = scratch / target.name
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        if replace_folder and target.exists():
            _replace_folder(draft, target, scratch.with_name("backup"))
        elif draft.is_dir() and target.is_dir():
            _move_into_folder(draft, target)
        else:
            draft.replace(target)


def _replace_folder(draft: Path, target: Path, backup: Path) -> None:
    """Replace the folder `target` with `draft`, and restore it if that fails."""
    try:
        target.rename(backup)
        draft.replace(target)
    finally:
        if not target.exists():
            backup.rename(target)


def _move_into_folder(draft: Path, target: Path) -> None:
    """Move a draft's files into a folder that exists. A mount point cannot be replaced by renaming."""
    if not is_empty_folder(target):
        raise DiffdetError(f"{target} is not empty; remove it, or choose another path")
    names = [path.name for path in draft.iterdir()]
    try:
        for name in names:
            (draft / name).rename(target / name)
    except BaseException:
        for name in names:
            if not (draft / name).exists():
                (target / name).rename(draft / name)
        raise


@contextmanager
def write_errors(subject: object) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into an error that names the input whose results were being written."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise DiffdetError(f"cannot write the results of {subject} ({cause}); choose another --out") from error


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_output(path) as draft:
        draft.write_bytes(content)


def json_bytes(content: object) -> bytes:
    """Encode as indented JSON. A name that is not UTF-8 gets escapes, from which `json.loads` restores it."""
    return (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json_bytes(content))


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a file that cannot be written, before any long work is spent on its content."""
    if any(path.resolve() == source.resolve() for source in inputs):
        raise DiffdetError(f"{path} is an input and would be overwritten; choose another path")
    folder = nearest_folder(path)
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DiffdetError(f"cannot write the file {path}; choose another path")


def nearest_folder(path: Path) -> Path:
    """Return the path if it is a folder, and otherwise its nearest existing parent, which may be a file."""
    path = path.resolve()
    return path if path.is_dir() else next(parent for parent in path.parents if parent.exists())


def user_cache() -> Path:
    """Return the folder for files that can always be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "diffdet")
