"""The folder that `diffdet detect` fills."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ..errors import DiffdetError, require
from . import formats, recording, tables
from .drawing import annotate, encode
from .files import check_writable, json_bytes, remove_stale_drafts, write_errors
from .journal import Entry, Journal, state_of
from .labels.coco import Coco
from .levels import levels_record
from .ownership import OwnedFiles
from .pooled import POOLED, PooledFiles, distinct
from .results import Detections
from .scenes import Pixels
from .sources import absolute, is_video

if TYPE_CHECKING:
    from .video import Video

log = logging.getLogger(__name__)
_FINISHED = ".finished"
_OF_IMAGES = {"json": ".json", "picture": ".detections.jpg", "geojson": ".geojson", "csv": ".csv"}


@contextmanager
def take_turn(folder: Path) -> Iterator[Journal]:
    """Wait until no other run is filling the folder, and yield its journal. A run that wrote nothing leaves nothing."""
    check_writable(folder / "results")
    home = folder / _FINISHED
    made = [path for path in (home, *home.parents) if not path.exists()]
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("waiting for another run that is writing to %s", folder)
        lock.acquire()
    try:
        with closing(Journal(home / "journal.sqlite")) as journal:
            yield journal
    finally:
        with suppress(OSError):
            if made and list(home.iterdir()) == [home / "lock"]:
                (home / "lock").unlink()
                for path in made:
                    path.rmdir()
        lock.release()


def _hash(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:32]


def _is_same_input(earlier: Entry, later: Entry) -> bool:
    """Whether it is one file, reached by another path or moved since."""
    try:
        return Path(earlier.source).samefile(later.source)
    except OSError:
        return earlier.state[:1] == later.state[:1]


class ResultFolder:
    """Names each result after its input's whole path below the inputs' common folder, so none collide.

    All is checked here, before anything is written.
    """

    def __init__(
        self,
        folder: Path,
        journal: Journal,
        inputs: Sequence[Path],
        kinds: Sequence[str],
        classes: tuple[str, ...],
        settings: str,
        coco: Coco | None = None,
    ) -> None:
        self._folder, self._journal, self._kinds, self._classes = folder, journal, kinds, classes
        self._owner = OwnedFiles("detect", folder / _FINISHED / "written")
        self._pooled = PooledFiles(folder, classes, coco, self._owner)
        self._others = journal.entries()  # once `_plan` has taken out the inputs of this run
        self._earlier: dict[Path, Entry] = {}
        self._entries = self._plan(inputs, _hash((settings, sorted(kinds))))
        self._finished = {path for path in inputs if self._is_finished(path)}
        self._check()
        for path in self._finished:
            if self._earlier[path] != self._entries[path]:  # it was moved
                self._enter(path, journal.detections(self._earlier[path].source, classes))

    def _plan(self, inputs: Sequence[Path], settings: str) -> dict[Path, Entry]:
        root = os.path.commonpath([absolute(path).parent for path in inputs])
        classes, pooled = _hash(self._classes), set(self._kinds) & set(POOLED)
        entries = {}
        for path in inputs:
            source = absolute(path)
            entries[path] = Entry(str(source), str(source.relative_to(root)), "", state_of(path), settings, classes, [])
        self._match_earlier(entries)

        new = [path for path in inputs if path not in self._earlier]
        taken = [entry.stem for entry in (*self._others.values(), *self._earlier.values())]
        stems = distinct([path.stem for path in new], [entries[path].name for path in new], taken)
        for path, stem in zip(new, stems, strict=True):
            entries[path] = entries[path]._replace(stem=stem, pooled=sorted(pooled))
        for path, earlier in self._earlier.items():
            entries[path] = entries[path]._replace(stem=earlier.stem, pooled=sorted({*pooled, *earlier.pooled}))
        return entries

    def _match_earlier(self, entries: dict[Path, Entry]) -> None:
        """Find what earlier runs recorded of these inputs, and refuse a name that another input has."""
        holders = {entry.name: entry for entry in self._others.values()}
        for path, entry in entries.items():
            if entry.source in self._others:
                self._earlier[path] = self._others.pop(entry.source)
        for path, entry in entries.items():
            holder = holders.get(entry.name)
            if holder is None or holder.source not in self._others:
                continue
            if not _is_same_input(holder, entry):
                raise DiffdetError(
                    f"the results of {path} would replace those of {holder.source}; choose another --out"
                )
            self._earlier[path] = self._others.pop(holder.source)

    def _targets(self, source: Path) -> dict[str, Path]:
        entry, endings = self._entries[source], recording.ENDINGS if is_video(source) else _OF_IMAGES
        targets = {kind: self._folder / f"{entry.name}{endings[kind]}" for kind in self._kinds if kind in endings}
        if "yolo" in self._kinds:
            targets["yolo"] = self._folder / "yolo" / "labels" / f"{entry.stem}.txt"
        return targets

    def _is_finished(self, source: Path) -> bool:
        earlier, entry = self._earlier.get(source), self._entries[source]
        unchanged = earlier is not None and earlier._replace(source=entry.source) == entry
        return unchanged and all(map(os.path.exists, self._targets(source).values()))

    def _members(self, kind: str, inputs: Sequence[Path]) -> list[Entry]:
        """The images in a pooled format: these, and those of earlier runs."""
        entries = [*self._others.values(), *(self._entries[path] for path in inputs)]
        return sorted((entry for entry in entries if kind in entry.pooled), key=lambda entry: Path(entry.source))

    def _check(self) -> None:
        if "geojson" in self._kinds:
            require("the format geojson", "geo")
        targets = []
        for kind in set(self._kinds) & set(POOLED):
            members = self._members(kind, list(self._entries))
            if len({entry.classes for entry in members}) > 1:
                raise DiffdetError(f"{self._folder} holds {kind} results with other classes; choose another --out")
            if kind == "coco":
                self._pooled.image_ids(members)
            targets += self._pooled.paths[kind]
        for source in self.unfinished():
            if not self._name_too_long(source):
                targets += self._targets(source).values()
        self._owner.check(*targets)
        folders = {self._folder / parent for entry in self._entries.values() for parent in Path(entry.name).parents}
        for folder in folders:
            remove_stale_drafts(folder)

    def _name_too_long(self, source: Path) -> bool:
        """Such an input fails alone, when its turn comes."""
        try:
            for target in self._targets(source).values():
                (self._folder / target.name).exists()  # in a folder that exists, or the name is not looked at
        except OSError:
            return True
        return False

    def unfinished(self) -> list[Path]:
        """The inputs that no earlier run with the same settings has done."""
        return [path for path in self._entries if path not in self._finished]

    def _begin(self, source: Path) -> dict[str, Path]:
        if self._name_too_long(source):
            raise DiffdetError(f"the name of {source} is too long to name its results after; shorten it")
        if source in self._earlier:
            self._journal.forget(self._earlier[source].source)
        return self._targets(source)

    def _enter(self, source: Path, found: Detections | None) -> None:
        entry = self._entries[source]
        self._journal.add(entry, found)
        if source in self._earlier and self._earlier[source].source != entry.source:
            self._journal.forget(self._earlier[source].source)
        self._finished.add(source)

    def write(self, source: Path, image: Pixels, found: Detections) -> None:
        contents = {}  # any of them may fail, so all are made before the first is written
        if "geojson" in self._kinds:
            contents["geojson"] = json_bytes(formats.geojson(source, found))
        if "csv" in self._kinds:
            contents["csv"] = (tables.HEADER + tables.csv_lines(tables.image_rows(source, found))).encode()
        if "json" in self._kinds:
            about = {"image": str(source), "width": image.shape[1], "height": image.shape[0]}
            levels = levels_record(getattr(image, "levels", None))
            contents["json"] = json_bytes({**about, **levels, "detections": found.to_records()})
        if "yolo" in self._kinds:
            contents["yolo"] = formats.yolo_text(found, image.shape).encode()
        if "picture" in self._kinds:
            contents["picture"] = encode(annotate(image, found), ".jpg")
        with write_errors(source):
            for kind, target in self._begin(source).items():
                self._owner.write_bytes(target, contents[kind])
        self._enter(source, found)

    @contextmanager
    def frames(self, video: "Video") -> Iterator[recording.AddFrame]:
        """What takes a video file's frames in turn. The results appear at the end, if all of them could be written."""
        source = Path(video.name)
        with write_errors(source), ExitStack() as stack:
            drafts = {
                kind: stack.enter_context(self._owner.atomic_output(path)) for kind, path in self._begin(source).items()
            }
            with recording.recording(video, drafts) as add:
                yield add

    def finish_video(self, source: Path) -> None:
        self._enter(source, None)

    def finish(self) -> None:
        """Write the files that cover all finished images, those of earlier runs included."""
        for kind in sorted(set(self._kinds) & set(POOLED)):
            members = self._members(kind, list(self._finished))
            if members:
                self._pooled.write(kind, members, lambda entry: self._journal.detections(entry.source, self._classes))
