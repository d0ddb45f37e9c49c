"""What all runs into one folder have finished, so that a command goes on where it stopped, and adds to the rest."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DiffdetError
from .results import Detections
from .sidecars import sidecars


class Entry(NamedTuple):
    source: str
    """The input's absolute path."""
    name: str
    """What its own results are named after, below the folder."""
    stem: str
    """What DOTA, YOLO and COCO know it as."""
    state: list[list[int | str]]
    """See `state_of`."""
    settings: str
    """A hash of the model, the options and the formats."""
    classes: str
    """A hash of the model's classes."""
    pooled: list[str]
    """The formats that cover all images, of which it is a part."""


def state_of(source: Path) -> list[list[int | str]]:
    """The size and time of an input, and then of its sidecars. Take it before reading, so that a later change shows."""
    try:
        states = [(path.name, path.stat()) for path in (source, *sidecars(source))]
    except OSError:
        return []
    return [[name, state.st_size, state.st_mtime_ns] for name, state in states]


class Journal:
    """An entry and its detections for each finished input. One process at a time may have it open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._connection is None:
                self._connection = sqlite3.connect(self._path, isolation_level=None)
                # An exclusive log needs no shared memory, which network file systems lack, and no sync for each entry.
                self._connection.executescript(
                    "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    "CREATE TABLE IF NOT EXISTS finished (source TEXT PRIMARY KEY, entry TEXT, detections BLOB)"
                )
            yield self._connection
        except sqlite3.Error as error:
            raise DiffdetError(
                f"cannot use {self._path} ({error}); free some space, or choose another --out"
            ) from error

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def entries(self) -> dict[str, Entry]:
        """By source."""
        if not self._path.exists():
            return {}
        with self._database() as database:
            entries = [Entry(*json.loads(text)) for (text,) in database.execute("SELECT entry FROM finished")]
        return {entry.source: entry for entry in entries}

    # A key is JSON, as SQLite's text cannot hold a name that is not UTF-8.

    def forget(self, source: str) -> None:
        with self._database() as database:
            database.execute("DELETE FROM finished WHERE source = ?", [json.dumps(source)])

    def add(self, entry: Entry, found: Detections | None) -> None:
        rows = b"" if found is None else np.c_[found.boxes, found.scores, found.labels].astype("<f4").tobytes()
        with self._database() as database:
            database.execute(
                "REPLACE INTO finished VALUES (?, ?, ?)", [json.dumps(entry.source), json.dumps(entry), rows]
            )

    def detections(self, source: str, classes: tuple[str, ...]) -> Detections:
        with self._database() as database:
            query = database.execute("SELECT detections FROM finished WHERE source = ?", [json.dumps(source)])
            rows = np.frombuffer(query.fetchone()[0], "<f4").reshape(-1, 7)
        return Detections(rows[:, :5], rows[:, 5], rows[:, 6].astype(np.int64), classes)
