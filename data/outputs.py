"""The folder of results that `diffdet detect --out` writes."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ..errors import DiffdetError, require
from . import recording, tables
from .drawing import annotate, encode_image
from .files import check_writable, json_bytes, remove_stale_drafts, write_errors
from .formats import geojson, yolo_text
from .journal import Entry, Journal, file_states
from .labels.coco import Coco
from .levels import levels_record
from .ownership import OwnedFiles
from .pooled import POOLED_FORMATS, PooledFiles, unique_names
from .results import Detections
from .scenes import Pixels
from .sources import absolute, is_video

if TYPE_CHECKING:
    from .video import Video

log = logging.getLogger(__name__)
_FINISHED = ".finished"
_IMAGE_SUFFIXES = {"json": ".json", "picture": ".detections.jpg", "geojson": ".geojson", "csv": ".csv"}


@contextmanager
def lock_folder(folder: Path) -> Iterator[Journal]:
    """Wait until no other run is writing to the folder, lock it, and yield its journal.

    If the run writes nothing, the folders that were created for the lock are removed again.
    """
    check_writable(folder / "results")
    state_folder = folder / _FINISHED
    created = [path for path in (state_folder, *state_folder.parents) if not path.exists()]
    state_folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(state_folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("waiting for another run that is writing to %s", folder)
        lock.acquire()
    try:
        with closing(Journal(state_folder / "journal.sqlite")) as journal:
            yield journal
    finally:
        with suppress(OSError):
            if created and list(state_folder.iterdir()) == [state_folder / "lock"]:
                (state_folder / "lock").unlink()
                for path in created:
                    path.rmdir()
        lock.release()


def _hash(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:32]


def _is_same_input(earlier: Entry, later: Entry) -> bool:
    """Return whether two entries are of one file, which was reached by another path or has been moved."""
    try:
        return Path(earlier.source).samefile(later.source)
    except OSError:
        return earlier.state[:1] == later.state[:1]  # the input's name, size and time, without its sidecars


class ResultFolder:
    """Writes the result files of one run, and skips the inputs that an earlier run finished.

    Each result is named after its input's path relative to the inputs' common folder, so that names do not collide. The
    constructor checks every target before anything is written. `settings` describes the model and the options: an input
    that was finished with other settings is done again.
    """

    def __init__(
        self,
        folder: Path,
        journal: Journal,
        inputs: Sequence[Path],
        formats: Sequence[str],
        classes: tuple[str, ...],
        settings: str,
        coco: Coco | None = None,
    ) -> None:
        self._folder, self._journal, self._formats, self._classes = folder, journal, formats, classes
        self._owned_files = OwnedFiles("detect", folder / _FINISHED / "written")
        self._pooled = PooledFiles(folder, classes, coco, self._owned_files)
        self._pooled_formats = sorted(set(formats) & set(POOLED_FORMATS))
        # The journal's entries start in `_other_entries`. `_plan` moves this run's to `_earlier_entries`.
        self._other_entries = journal.entries()
        self._earlier_entries: dict[Path, Entry] = {}
        self._entries = self._plan(inputs, _hash((settings, sorted(formats))))
        self._finished = {path for path in inputs if self._is_finished(path)}
        self._check_targets()
        for path in self._finished:
            if self._earlier_entries[path] != self._entries[path]:  # the input was moved
                self._mark_finished(path, journal.detections(self._earlier_entries[path].source, classes))

    def _plan(self, inputs: Sequence[Path], settings: str) -> dict[Path, Entry]:
        """Return the journal entry that each input will have once it is finished."""
        root = os.path.commonpath([absolute(path).parent for path in inputs])
        classes = _hash(self._classes)
        entries = {}
        for path in inputs:
            source = absolute(path)
            entries[path] = Entry(
                str(source), str(source.relative_to(root)), "", file_states(path), settings, classes, []
            )
        self._match_earlier(entries)

        new = [path for path in inputs if path not in self._earlier_entries]
        taken = [entry.stem for entry in (*self._other_entries.values(), *self._earlier_entries.values())]
        stems = unique_names([path.stem for path in new], [entries[path].name for path in new], taken)
        for path, stem in zip(new, stems, strict=True):
            entries[path] = entries[path]._replace(stem=stem, pooled=self._pooled_formats)
        for path, earlier in self._earlier_entries.items():
            pooled = sorted({*self._pooled_formats, *earlier.pooled})
            entries[path] = entries[path]._replace(stem=earlier.stem, pooled=pooled)
        return entries

    def _match_earlier(self, entries: dict[Path, Entry]) -> None:
        """Find what earlier runs recorded of these inputs, and refuse a result name that another input has taken."""
        by_name = {entry.name: entry for entry in self._other_entries.values()}
        for path, entry in entries.items():
            if entry.source in self._other_entries:
                self._earlier_entries[path] = self._other_entries.pop(entry.source)
        for path, entry in entries.items():
            namesake = by_name.get(entry.name)
            if namesake is None or namesake.source not in self._other_entries:
                continue
            if not _is_same_input(namesake, entry):
                raise DiffdetError(
                    f"the results of {path} would replace those of {namesake.source}; choose another --out"
                )
            self._earlier_entries[path] = self._other_entries.pop(namesake.source)

    def _targets(self, source: Path) -> dict[str, Path]:
        """Return the paths of one input's result files, by format."""
        entry = self._entries[source]
        suffixes = recording.SUFFIXES if is_video(source) else _IMAGE_SUFFIXES
        targets = {
            format_name: self._folder / f"{entry.name}{suffixes[format_name]}"
            for format_name in self._formats
            if format_name in suffixes
        }
        if "yolo" in self._formats:
            targets["yolo"] = self._folder / "yolo" / "labels" / f"{entry.stem}.txt"
        return targets

    def _is_finished(self, source: Path) -> bool:
        earlier, entry = self._earlier_entries.get(source), self._entries[source]
        unchanged = earlier is not None and earlier._replace(source=entry.source) == entry
        return unchanged and all(map(os.path.exists, self._targets(source).values()))

    def _pooled_entries(self, format_name: str, inputs: Sequence[Path]) -> list[Entry]:
        """Return the entries that belong in a pooled format's files: those of `inputs` and those of earlier runs."""
        entries = [*self._other_entries.values(), *(self._entries[path] for path in inputs)]
        return sorted((entry for entry in entries if format_name in entry.pooled), key=lambda entry: Path(entry.source))

    def _check_targets(self) -> None:
        """Refuse the run if it would overwrite a file that it did not write or mix classes, and remove stale drafts."""
        if "geojson" in self._formats:
            require("the format geojson", "geo")
        targets = []
        for format_name in self._pooled_formats:
            entries = self._pooled_entries(format_name, list(self._entries))
            if len({entry.classes for entry in entries}) > 1:
                raise DiffdetError(
                    f"{self._folder} holds {format_name} results with other classes; choose another --out"
                )
            if format_name == "coco":
                self._pooled.image_ids(entries)
            targets += self._pooled.paths[format_name]
        for source in self.unfinished():
            if not self._name_too_long(source):
                targets += self._targets(source).values()
        self._owned_files.check(*targets)
        folders = {self._folder / parent for entry in self._entries.values() for parent in Path(entry.name).parents}
        for folder in folders:
            remove_stale_drafts(folder)

    def _name_too_long(self, source: Path) -> bool:
        """Return whether a result's name is too long for the file system. Only that input then fails."""
        try:
            for target in self._targets(source).values():
                # The system checks a name's length only in a folder that exists.
                (self._folder / target.name).exists()
        except OSError:
            return True
        return False

    def unfinished(self) -> list[Path]:
        """Return the inputs that no earlier run with the same settings has finished."""
        return [path for path in self._entries if path not in self._finished]

    def _prepare_targets(self, source: Path) -> dict[str, Path]:
        """Mark an input as unfinished, as its files are about to be replaced, and return their paths by format."""
        if self._name_too_long(source):
            raise DiffdetError(f"the name of {source} is too long to name its results after; shorten it")
        if source in self._earlier_entries:
            self._journal.forget(self._earlier_entries[source].source)
        return self._targets(source)

    def _mark_finished(self, source: Path, detections: Detections | None) -> None:
        entry = self._entries[source]
        self._journal.add(entry, detections)
        if source in self._earlier_entries and self._earlier_entries[source].source != entry.source:
            self._journal.forget(self._earlier_entries[source].source)
        self._finished.add(source)

    def write_image(self, source: Path, image: Pixels, detections: Detections) -> None:
        """Write one image's result files, and record the image as finished."""
        contents = {}  # any of them may fail, so all are encoded before the first is written
        if "geojson" in self._formats:
            contents["geojson"] = json_bytes(geojson(source, detections))
        if "csv" in self._formats:
            contents["csv"] = (tables.HEADER + tables.csv_lines(tables.image_rows(source, detections))).encode()
        if "json" in self._formats:
            header = {"image": str(source), "width": image.shape[1], "height": image.shape[0]}
            levels = levels_record(getattr(image, "levels", None))
            contents["json"] = json_bytes({**header, **levels, "detections": detections.to_records()})
        if "yolo" in self._formats:
            contents["yolo"] = yolo_text(detections, image.shape).encode()
        if "picture" in self._formats:
            contents["picture"] = encode_image(annotate(image, detections), ".jpg")
        with write_errors(source):
            for format_name, target in self._prepare_targets(source).items():
                self._owned_files.write_bytes(target, contents[format_name])
        self._mark_finished(source, detections)

    @contextmanager
    def open_recording(self, video: "Video") -> Iterator[recording.AddFrame]:
        """Yield a function that takes each frame's result. The files appear at the end, if all could be written."""
        source = Path(video.name)
        with write_errors(source), ExitStack() as stack:
            drafts = {
                format_name: stack.enter_context(self._owned_files.atomic_output(path))
                for format_name, path in self._prepare_targets(source).items()
            }
            with recording.record_to(video, drafts) as add_frame:
                yield add_frame

    def finish_video(self, source: Path) -> None:
        """Record a video file as finished. Call it only if all its frames were read."""
        self._mark_finished(source, None)

    def write_pooled_files(self) -> None:
        """Write the files that cover all finished images, those of earlier runs included."""
        for format_name in self._pooled_formats:
            entries = self._pooled_entries(format_name, list(self._finished))
            if entries:
                self._pooled.write(
                    format_name, entries, lambda entry: self._journal.detections(entry.source, self._classes)
                )
