"""The record of the inputs that are finished in a folder of results, from which a later run resumes."""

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
    """One finished input. It is stored as a JSON list, so the order of the fields matters."""

    source: str
    """The input's absolute path."""
    name: str
    """The path that its result files are named after, relative to the folder of results."""
    stem: str
    """Its unique name in the DOTA, YOLO and COCO formats."""
    state: list[list[int | str]]
    """The name, size and modification time of the input and its sidecars, from `file_states`."""
    settings: str
    """A hash of the model, the options and the formats."""
    classes: str
    """A hash of the model's classes."""
    pooled: list[str]
    """The pooled formats (COCO, DOTA and YOLO) whose files include this input."""


def file_states(source: Path) -> list[list[int | str]]:
    """Return the name, size and modification time of an input and then of each of its sidecars.

    Call this before reading the input, so that a change during the run is noticed by the next run.
    """
    try:
        states = [(path.name, path.stat()) for path in (source, *sidecars(source))]
    except OSError:
        return []
    return [[name, state.st_size, state.st_mtime_ns] for name, state in states]


class Journal:
    """An SQLite database with the entry and the detections of each finished input.

    One process at a time may have it open. Its keys are paths encoded as JSON, because SQLite's text cannot hold a name
    that is not UTF-8.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._connection is None:
                self._connection = sqlite3.connect(self._path, isolation_level=None)
                # A write-ahead log avoids a sync for each entry. In exclusive mode it needs no shared memory, which
                # network file systems lack.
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
        """Return all entries, keyed by the input's absolute path."""
        if not self._path.exists():
            return {}
        with self._database() as database:
            entries = [Entry(*json.loads(text)) for (text,) in database.execute("SELECT entry FROM finished")]
        return {entry.source: entry for entry in entries}

    def forget(self, source: str) -> None:
        with self._database() as database:
            database.execute("DELETE FROM finished WHERE source = ?", [json.dumps(source)])

    def add(self, entry: Entry, detections: Detections | None) -> None:
        """Record an input as finished. A video has no `detections` here."""
        rows = b""
        if detections is not None:
            rows = np.column_stack([detections.boxes, detections.scores, detections.labels]).astype("<f4").tobytes()
        with self._database() as database:
            database.execute(
                "REPLACE INTO finished VALUES (?, ?, ?)", [json.dumps(entry.source), json.dumps(entry), rows]
            )

    def detections(self, source: str, classes: tuple[str, ...]) -> Detections:
        with self._database() as database:
            query = database.execute("SELECT detections FROM finished WHERE source = ?", [json.dumps(source)])
            rows = np.frombuffer(query.fetchone()[0], "<f4").reshape(-1, 7)
        return Detections(rows[:, :5], rows[:, 5], rows[:, 6].astype(np.int64), classes)
