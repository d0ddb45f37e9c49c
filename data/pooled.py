"""The result files that cover all images in a folder: DOTA's, COCO's, and YOLO's list of classes."""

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
POOLED = ("coco", "dota", "yolo")
Results = Iterable[tuple[Entry, Detections]]


def distinct(wanted: Sequence[str], fuller: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Names that differ as words, whatever their letter case: the wanted one, else the fuller, else that numbered."""

    def key(name: str) -> str:
        return formats.word(name).lower()

    used = set(map(key, taken))
    counts = Counter(map(key, wanted))
    names = []
    for short, long in zip(wanted, fuller, strict=True):
        name = short if counts[key(short)] == 1 and key(short) not in used else formats.word(long)
        number = 1
        while key(name) in used:
            number += 1
            name = f"{formats.word(long)}~{number}"
        used.add(key(name))
        names.append(name)
    return names


class PooledFiles:
    def __init__(self, folder: Path, classes: tuple[str, ...], coco: Coco | None, owner: OwnedFiles) -> None:
        self._classes, self._coco, self._owner = classes, coco, owner
        self.paths = {
            "coco": [folder / "coco.json"],
            "dota": [folder / "dota" / f"Task1_{formats.word(name)}.txt" for name in distinct(classes, classes)],
            "yolo": [folder / "yolo" / "names.yaml"],
        }

    def image_ids(self, entries: Sequence[Entry]) -> dict[str, int | str]:
        """COCO's, by source."""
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

    def write(self, kind: str, entries: Sequence[Entry], detections: Callable[[Entry], Detections]) -> None:
        results = ((entry, detections(entry)) for entry in entries)
        if kind == "dota":
            self._write_dota(results)
        elif kind == "coco":
            self._write_coco(self._coco_records(results, self.image_ids(entries)))
        else:
            names = yaml.safe_dump({"names": dict(enumerate(self._classes))}, allow_unicode=True)
            self._owner.write_bytes(self.paths["yolo"][0], names.encode())

    def _write_dota(self, results: Results) -> None:
        """The server wants a file for every class, even an empty one."""
        with ExitStack() as stack:
            drafts = [stack.enter_context(self._owner.atomic_output(path)) for path in self.paths["dota"]]
            for draft in drafts:
                draft.touch()
            for entry, found in results:
                lines = defaultdict(list)
                for label, line in formats.dota_lines(formats.word(entry.stem), found):
                    lines[label].append(line)
                for label, own in lines.items():
                    with drafts[label].open("a", encoding="utf-8", errors="surrogateescape", newline="") as file:
                        file.writelines(own)

    def _coco_records(self, results: Results, image_ids: dict[str, int | str]) -> Iterator[dict[str, object]]:
        categories: Sequence[int | None] = formats.coco_category_ids(self._classes)
        if self._coco:
            ids = {class_key(name): key for key, name in self._coco.classes.items()}
            categories = [ids.get(class_key(name)) for name in self._classes]
            absent = [name for name in self._classes if class_key(name) not in ids]
            if absent:
                log.warning("coco.json leaves out %s, which %s lacks", ", ".join(absent), self._coco.path)
        names = dict(zip(categories, self._classes, strict=True))
        for entry, found in results:
            for record in formats.coco_records(image_ids[entry.source], found, categories):
                # COCO's tools pass over the two names, with which the file can be scored on labels in any format.
                yield {**record, "file_name": entry.name, "category_name": names[record["category_id"]]}

    def _write_coco(self, records: Iterable[dict[str, object]]) -> None:
        with self._owner.atomic_output(self.paths["coco"][0]) as draft, draft.open("w") as file:
            file.write("[")
            file.writelines(("," if number else "") + "\n" + json.dumps(r) for number, r in enumerate(records))
            file.write("\n]\n")
