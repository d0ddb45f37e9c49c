"""A command replaces only the files that it wrote itself, and that nobody has changed since."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import DiffdetError
from . import files

LEDGER = ".diffdet-written"
"""The hidden file that lists a folder's outputs. Each line hashes a command, a file name and its content."""

_CHUNK_BYTES = 1 << 20


class OwnedFiles:
    """Writes one command's files atomically, at paths that its user chose, and refuses to replace any others.

    By default each folder has its ledger. A command that fills a tree of folders can give one `ledger` for all.
    """

    def __init__(self, command: str, ledger: Path | None = None) -> None:
        self._command, self._ledger = command, ledger
        self._fingerprints: dict[Path, set[bytes]] = {}

    def check(self, *paths: Path) -> None:
        """Refuse files that cannot or must not be written. Call it before the work that makes their content."""
        for path in paths:
            files.check_writable(path)
            self._check_replaceable(path)
        for folder in {files.nearest_folder(path) for path in paths}:
            files.remove_stale_drafts(folder)

    @contextmanager
    def atomic_output(self, path: Path) -> Iterator[Path]:
        """Yield a scratch path, and move the file made there to `path` on success."""
        with files.atomic_output(path) as draft:
            yield draft
            self._check_replaceable(path)
            ledger = self._ledger_of(path)
            ledger.parent.mkdir(parents=True, exist_ok=True)
            # The file is recorded before it is moved, so that a killed run leaves no unrecorded file.
            with ledger.open("ab") as file:
                file.write(b"\n" + self._fingerprint(path, draft))

    def write_bytes(self, path: Path, content: bytes) -> None:
        with self.atomic_output(path) as draft:
            draft.write_bytes(content)

    def write_json(self, path: Path, content: object) -> None:
        self.write_bytes(path, files.json_bytes(content))

    def _ledger_of(self, path: Path) -> Path:
        return self._ledger or path.parent / LEDGER

    def _fingerprint(self, path: Path, content: Path) -> bytes:
        """Return the ledger's line for a file at `path` that has the bytes of the file `content`."""
        name = os.path.relpath(path, self._ledger_of(path).parent)
        digest = hashlib.sha256(os.fsencode(f"{self._command}\0{name}\0"))
        with content.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
        return digest.hexdigest()[:32].encode()

    def _wrote(self, path: Path) -> bool:
        """Return whether this command wrote the file as it is now. The ledger is read again only on a miss."""
        fingerprint, ledger = self._fingerprint(path, path), self._ledger_of(path)
        if fingerprint not in self._fingerprints.get(ledger, ()) and ledger.is_file():
            self._fingerprints[ledger] = set(ledger.read_bytes().split())
        return fingerprint in self._fingerprints.get(ledger, ())

    def _check_replaceable(self, path: Path) -> None:
        if not path.exists():
            return
        if path.is_file():
            # `mktemp` leaves an empty file for its caller to fill, but an empty label file says "no objects".
            placeholder = path.stat().st_size == 0 and path.suffix.lower() != ".txt"
            if placeholder or self._wrote(path):
                return
        raise DiffdetError(
            f"{path} would be overwritten, but 'diffdet {self._command}' did not write it, or it was changed since; "
            "move it, or choose another path"
        )
