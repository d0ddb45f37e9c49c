"""Maps the class names and numbers in result files to a dataset's classes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from ..formats import safe_name
from ..labels.coco import Coco
from ..labels.sample import Sample, class_key
from ..labels.yolo import read_schema
from ..results import Detections
from .table import Key, Table


def parse_class_map(options: Sequence[str]) -> dict[str, str]:
    """Merge the values of `--class-map`: pairs such as "0=ship,van=car,boat=", or files that number the classes.

    An empty new name drops the class. A file is a list of names, a YOLO YAML file or a COCO annotation file.
    """
    class_map: dict[str, str] = {}
    for option in options:
        path = Path(option)
        if "=" not in option:
            if not path.is_file():
                raise DiffdetError(f"--class-map takes pairs such as 0=ship,van=car, or a file; {option} is neither")
            names = Coco(path).classes if path.suffix.lower() == ".json" else read_schema(path).names
            class_map.update({str(number): name for number, name in names.items()})
            continue
        for pair in filter(str.strip, re.split("[,;]", option)):
            old, separator, new = (part.strip() for part in pair.partition("="))
            if not old or not separator or "=" in new:
                raise DiffdetError(f"--class-map: {pair.strip()!r} is not OLD=NEW; put commas between the pairs")
            if class_map.setdefault(old, new) != new:
                raise DiffdetError(f"--class-map maps {old!r} to both {class_map[old]!r} and {new!r}; keep one")
    return class_map


def _key_of(name: Key) -> str:
    """Return `class_key` of a name as `detect` would write it in a DOTA file's name, where some characters become _."""
    return class_key(safe_name(str(name)))


class Renaming:
    """Applies a class map to a model's detections, and keeps only the `wanted` classes, if any are given."""

    def __init__(self, classes: Sequence[str], class_map: Mapping[str, str], wanted: Sequence[str] | None) -> None:
        name_keys = [_key_of(name) for name in classes]
        for old in class_map:
            if _key_of(old) not in name_keys:
                raise DiffdetError(f"--class-map names {old!r}, but the model's classes are {', '.join(classes[:20])}")
        new_names = {_key_of(old): new for old, new in class_map.items()}
        renamed = [new_names.get(name_key, name) for name_key, name in zip(name_keys, classes, strict=True)]
        kept = {_key_of(name): name for name in renamed if name}
        if wanted is not None:
            kept = {name_key: name for name_key, name in kept.items() if name_key in map(_key_of, wanted)}
        labels = {name_key: label for label, name_key in enumerate(kept)}
        self.classes = tuple(kept.values())
        self._labels = np.array([labels.get(_key_of(name), -1) for name in renamed])

    def apply(self, detections: Detections) -> Detections:
        """Return the detections with their new classes, without those of dropped classes."""
        labels = self._labels[detections.labels]
        return Detections(detections.boxes, detections.scores, labels, self.classes)[labels >= 0]


class ClassIndex:
    """Gives each class in the result files a label, which is its index in `names`.

    `names` starts with the `scored` classes. Classes that the dataset lacks are added after them.
    """

    def __init__(self, samples: Sequence[Sample], class_map: Mapping[str, str], scored: Sequence[str] | None) -> None:
        names = sorted({name for sample in samples for name in sample.names})
        self._labelled = {_key_of(name): name for name in names}
        self._dataset_ids = samples[0].class_ids or {}
        self._map = {_key_of(old): new for old, new in class_map.items()}
        self.scored = tuple(self._labelled.values() if scored is None else scored)
        self.names = list(self.scored)
        self._labels = {_key_of(name): label for label, name in enumerate(self.names)}
        self.assumed: dict[int, int] = {}
        """The class number of each label whose name was taken from the dataset's numbering, which may be wrong."""

    def _name(self, key: Key, table: Table, only_class: bool) -> tuple[str, bool]:
        """Return a class's name after renaming, and whether that name was assumed from the dataset's numbering."""
        if isinstance(key, str) and (not key.isdecimal() or _key_of(key) in self._labelled):
            return self._map.get(_key_of(key), key), False
        number = int(key)
        if str(number) in self._map:
            name, assumed = self._map[str(number)], False
        elif number in table.class_ids:
            name, assumed = table.class_ids[number], False
        elif number in self._dataset_ids:
            name, assumed = self._dataset_ids[number], True
        elif only_class and len(self._labelled) == 1:
            name, assumed = next(iter(self._labelled.values())), False
        else:
            raise DiffdetError(
                f"{table.path} has the class number {number}, but no name for it. Give the detector's list of names "
                f"as --class-map FILE, or pairs such as --class-map {number}={self.scored[0]}; the dataset has "
                + ", ".join(self.scored[:20])
            )
        return self._map.get(_key_of(name), name), assumed

    def label(self, key: Key, table: Table, only_class: bool) -> int:
        """Return the label of one of a table's classes, or -1 to drop it. `only_class` says that there is no other."""
        name, assumed = self._name(key, table, only_class)
        name_key = _key_of(name)
        if not name or (name_key not in self._labels and name_key in self._labelled):
            return -1
        if name_key not in self._labels:
            self._labels[name_key] = len(self.names)
            self.names.append(name)
        if assumed:
            self.assumed[self._labels[name_key]] = int(key)
        return self._labels[name_key]

    def declared(self, tables: Sequence[Table]) -> list[bool]:
        """Return, for each of `names`, whether the files or the class map name the class, even without a detection."""
        stated = {table.sole_class for table in tables if table.sole_class}
        stated.update(tables[0].class_ids.values(), self._map.values())  # all files of one run share their names
        if self.assumed:
            stated.update(self._dataset_ids.values())
        name_keys = {_key_of(self._map.get(_key_of(name), name)) for name in stated}
        return [_key_of(name) in name_keys for name in self.names]
