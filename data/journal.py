"""What a run has finished, so that the same command goes on where it was stopped."""

import hashlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np

from ..errors import DiffdetError
from .files import write_bytes
from .results import Detections
from .sources import absolute

FINISHED = ".finished"


class Journal:
    """One entry for each result name: its input, that file's size and time, the run's settings, the detections."""

    def __init__(self, folder: Path, settings: str) -> None:
        self._folder, self._settings = folder / FINISHED, settings

    def _entry(self, name: Path) -> Path:
        return self._folder / f"{hashlib.sha256(bytes(name)).hexdigest()[:32]}.npz"

    def stamp(self, source: Path) -> str:
        """Take it before reading the file, so that a later change shows."""
        state = source.stat() if source.exists() else None
        return json.dumps([str(absolute(source)), state and [state.st_size, state.st_mtime_ns], self._settings])

    def has(self, name: Path, source: Path) -> bool:
        try:
            with np.load(self._entry(name)) as entry:
                stamp = str(entry["stamp"])
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile):
            return False
        if (earlier := Path(json.loads(stamp)[0])).exists() and source.exists() and not earlier.samefile(source):
            raise DiffdetError(f"the results of {source} would replace those of {earlier}; choose another --out")
        return stamp == self.stamp(source)

    def forget(self, name: Path) -> None:
        self._entry(name).unlink(missing_ok=True)

    def add(self, name: Path, stamp: str, found: Detections | None) -> None:
        arrays = {} if found is None else {"boxes": found.boxes, "scores": found.scores, "labels": found.labels}
        np.savez(file := io.BytesIO(), stamp=stamp, **arrays)  # type: ignore[arg-type]
        write_bytes(self._entry(name), file.getvalue())

    def read(self, name: Path, classes: tuple[str, ...]) -> Detections:
        with np.load(self._entry(name)) as entry:
            return Detections(entry["boxes"], entry["scores"], entry["labels"], classes)
