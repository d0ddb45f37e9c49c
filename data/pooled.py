"""The pooled result files, which cover all images in a folder: DOTA's, COCO's, and YOLO's list of classes."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import yaml

from ..errors import DiffdetError
from . import formats
from .journal import Entry
from .labels.coco import Coco
from .labels.sample import class_key
from .ownership import OwnedFiles
from .results import Detections

log = logging.getLogger(__name__)
POOLED_FORMATS = ("coco", "dota", "yolo")
Results = Iterable[tuple[Entry, Detections]]


def _name_key(name: str) -> str:
    return formats.safe_name(name).lower()


def unique_names(short_names: Sequence[str], long_names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Return a name for each item that stays unique as a file name or a field, whatever its letter case.

    An item gets its short name if no other has it, or else its long name, or else its long name with a number.
    """
    used = set(map(_name_key, taken))
    counts = Counter(map(_name_key, short_names))
    names = []
    for short, long in zip(short_names, long_names, strict=True):
        is_free = counts[_name_key(short)] == 1 and _name_key(short) not in used
        name = short if is_free else formats.safe_name(long)
        number = 1
        while _name_key(name) in used:
            number += 1
            name = f"{formats.safe_name(long)}~{number}"
        used.add(_name_key(name))
        names.append(name)
    return names


class PooledFiles:
    """Writes the pooled files of a folder. `paths` lists them by format, and `coco` supplies COCO's ids if given."""

    def __init__(self, folder: Path, classes: tuple[str, ...], coco: Coco | None, owned_files: OwnedFiles) -> None:
        self._classes, self._coco, self._owned_files = classes, coco, owned_files
        self.paths = {
            "coco": [folder / "coco.json"],
            "dota": [
                folder / "dota" / f"Task1_{formats.safe_name(name)}.txt" for name in unique_names(classes, classes)
            ],
            "yolo": [folder / "yolo" / "names.yaml"],
        }

    def image_ids(self, entries: Sequence[Entry]) -> dict[str, int | str]:
        """Return the COCO image id of each entry, keyed by its source."""
        if not self._coco:
            numbers = {entry.source: int(entry.stem) for entry in entries if entry.stem.isdecimal()}
            if len(set(numbers.values())) == len(entries):
                return dict(numbers)
            return {entry.source: entry.stem for entry in entries}
        ids = {Path(name).name: key for key, name in self._coco.images.items()}
        names = {entry.source: Path(entry.source).name for entry in entries}
        for source, name in names.items():
            if name not in ids:
                raise DiffdetError(f"{self._coco.path} does not list {source}; leave it out, or choose another --out")
        if len(ids) < len(self._coco.images) or len(set(names.values())) < len(names):
            raise DiffdetError(f"two images share a file name, so {self._coco.path} cannot give their ids; rename one")
        return {source: ids[name] for source, name in names.items()}

    def write(self, format_name: str, entries: Sequence[Entry], load_detections: Callable[[Entry], Detections]) -> None:
        """Write the files of one format, loading the detections of one entry at a time."""
        results = ((entry, load_detections(entry)) for entry in entries)
        if format_name == "dota":
            self._write_dota(results)
        elif format_name == "coco":
            self._write_coco(self._coco_records(results, self.image_ids(entries)))
        else:
            names = yaml.safe_dump({"names": dict(enumerate(self._classes))}, allow_unicode=True)
            self._owned_files.write_bytes(self.paths["yolo"][0], names.encode())

    def _write_dota(self, results: Results) -> None:
        """Write a file for every class, even an empty one, as DOTA's evaluation server requires."""
        with ExitStack() as stack:
            drafts = [stack.enter_context(self._owned_files.atomic_output(path)) for path in self.paths["dota"]]
            for draft in drafts:
                draft.touch()
            for entry, detections in results:
                lines = defaultdict(list)
                for label, line in formats.dota_lines(formats.safe_name(entry.stem), detections):
                    lines[label].append(line)
                for label, class_lines in lines.items():
                    with drafts[label].open("a", encoding="utf-8", errors="surrogateescape", newline="") as file:
                        file.writelines(class_lines)

    def _coco_records(self, results: Results, image_ids: dict[str, int | str]) -> Iterator[dict[str, object]]:
        categories: Sequence[int | None] = formats.coco_category_ids(self._classes)
        if self._coco:
            ids = {class_key(name): key for key, name in self._coco.classes.items()}
            categories = [ids.get(class_key(name)) for name in self._classes]
            absent = [name for name in self._classes if class_key(name) not in ids]
            if absent:
                log.warning("coco.json leaves out %s, which %s lacks", ", ".join(absent), self._coco.path)
        names = dict(zip(categories, self._classes, strict=True))
        for entry, detections in results:
            for record in formats.coco_records(image_ids[entry.source], detections, categories):
                # COCO's tools ignore the two names. They let the file be scored against labels in any format.
                yield {**record, "file_name": entry.name, "category_name": names[record["category_id"]]}

    def _write_coco(self, records: Iterable[dict[str, object]]) -> None:
        with self._owned_files.atomic_output(self.paths["coco"][0]) as draft, draft.open("w") as file:
            file.write("[")
            separator = "\n"
            for record in records:
                file.write(separator + json.dumps(record))
                separator = ",\n"
            file.write("\n]\n")
