"""From the classes that result files name or number to a dataset's classes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from ..formats import word
from ..labels.coco import Coco
from ..labels.sample import Sample, class_key
from ..labels.yolo import read_legend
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
            names = Coco(path).classes if path.suffix.lower() == ".json" else read_legend(path).names
            class_map.update({str(number): name for number, name in names.items()})
            continue
        for pair in filter(str.strip, re.split("[,;]", option)):
            old, separator, new = (part.strip() for part in pair.partition("="))
            if not old or not separator or "=" in new:
                raise DiffdetError(f"--class-map: {pair.strip()!r} is not OLD=NEW; put commas between the pairs")
            if class_map.setdefault(old, new) != new:
                raise DiffdetError(f"--class-map maps {old!r} to both {class_map[old]!r} and {new!r}; keep one")
    return class_map


def _spelling(name: Key) -> str:
    """A DOTA file's name has an underscore for any character that a file name cannot hold."""
    return class_key(word(str(name)))


class Renaming:
    """Applies a class map to a live model's detections, and keeps only the `wanted` classes, if any are given."""

    def __init__(self, classes: Sequence[str], class_map: Mapping[str, str], wanted: Sequence[str] | None) -> None:
        spellings = [_spelling(name) for name in classes]
        for old in class_map:
            if _spelling(old) not in spellings:
                raise DiffdetError(f"--class-map names {old!r}, but the model's classes are {', '.join(classes[:20])}")
        new_names = {_spelling(old): new for old, new in class_map.items()}
        renamed = [new_names.get(spelling, name) for spelling, name in zip(spellings, classes, strict=True)]
        kept = {_spelling(name): name for name in renamed if name}
        if wanted is not None:
            kept = {spelling: name for spelling, name in kept.items() if spelling in map(_spelling, wanted)}
        labels = {spelling: label for label, spelling in enumerate(kept)}
        self.classes = tuple(kept.values())
        self._labels = np.array([labels.get(_spelling(name), -1) for name in renamed])

    def apply(self, found: Detections) -> Detections:
        labels = self._labels[found.labels]
        return Detections(found.boxes, found.scores, labels, self.classes)[labels >= 0]


class ClassIndex:
    """Gives each class of the results its label. Classes that the dataset lacks are added after the scored ones."""

    def __init__(self, samples: Sequence[Sample], class_map: Mapping[str, str], scored: Sequence[str] | None) -> None:
        names = sorted({name for sample in samples for name in sample.names})
        self._labelled = {_spelling(name): name for name in names}
        self._dataset_ids = samples[0].class_ids or {}
        self._map = {_spelling(old): new for old, new in class_map.items()}
        self.scored = tuple(self._labelled.values() if scored is None else scored)
        self.names = list(self.scored)
        self._labels = {_spelling(name): label for label, name in enumerate(self.names)}
        self.guessed: dict[int, int] = {}
        """By label, each class number that was named by the dataset, whose numbering may not be the detector's."""

    def _name(self, key: Key, table: Table, only_class: bool) -> tuple[str, bool]:
        """Return a class's name after renaming, and whether it rests on the dataset's numbering."""
        if isinstance(key, str) and (not key.isdecimal() or _spelling(key) in self._labelled):
            return self._map.get(_spelling(key), key), False
        number = int(key)
        if str(number) in self._map:
            name, guessed = self._map[str(number)], False
        elif number in table.class_ids:
            name, guessed = table.class_ids[number], False
        elif number in self._dataset_ids:
            name, guessed = self._dataset_ids[number], True
        elif only_class and len(self._labelled) == 1:
            name, guessed = next(iter(self._labelled.values())), False
        else:
            raise DiffdetError(
                f"{table.path} has the class number {number}, which nothing names. Give the detector's list of names "
                f"as --class-map FILE, or pairs such as --class-map {number}={self.scored[0]}; the dataset has "
                + ", ".join(self.scored[:20])
            )
        return self._map.get(_spelling(name), name), guessed

    def label(self, key: Key, table: Table, only_class: bool) -> int:
        """Return the label of one of a table's classes, or -1 to drop it. `only_class` says that there is no other."""
        name, guessed = self._name(key, table, only_class)
        spelling = _spelling(name)
        if not name or (spelling not in self._labels and spelling in self._labelled):
            return -1
        if spelling not in self._labels:
            self._labels[spelling] = len(self.names)
            self.names.append(name)
        if guessed:
            self.guessed[self._labels[spelling]] = int(key)
        return self._labels[spelling]

    def declared(self, tables: Sequence[Table]) -> list[bool]:
        """For each of `names`, return whether the detector is said to know the class, even if it detected none."""
        stated = {table.sole_class for table in tables if table.sole_class}
        stated.update(tables[0].class_ids.values(), self._map.values())  # all files of one run share their names
        if self.guessed:
            stated.update(self._dataset_ids.values())
        spellings = {_spelling(self._map.get(_spelling(name), name)) for name in stated}
        return [_spelling(name) in spellings for name in self.names]
