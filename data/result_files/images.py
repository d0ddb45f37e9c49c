"""Matches the image ids and names in result files to a dataset's samples."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ...errors import DiffdetError
from ..formats import safe_name
from ..labels.sample import Sample
from ..sources import IMAGE_SUFFIXES, absolute
from .table import Key

_DOTA_PATCH = re.compile(r".+__[\d.]+__\d+___\d+")


def _path_endings(name: str) -> Iterator[str]:
    """Yield a path's endings, longest first, each with and without its suffix, as `detect` would write them."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").lower())
    for start in range(len(path.parts)):
        ending = safe_name("/".join(path.parts[start:]))
        yield ending
        if path.suffix in IMAGE_SUFFIXES:
            yield ending.removesuffix(path.suffix)


class SampleIndex:
    """Finds a sample by its COCO id, by the longest ending of its path, or by the number that is its stem."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._ids = {sample.image_id: index for index, sample in enumerate(samples) if sample.image_id is not None}
        self._names: dict[Key, set[int]] = defaultdict(set)
        for index, sample in enumerate(samples):
            for ending in _path_endings(str(absolute(sample.image))):
                self._names[ending].add(index)
            if sample.image.stem.isdecimal():
                self._names[int(sample.image.stem)].add(index)
        self._index_by_key: dict[Key, int] = {}
        self._key_by_index: dict[int, Key] = {}

    def _candidates(self, key: Key) -> set[int]:
        """Return the indices of all samples that `key` could stand for."""
        if isinstance(key, int):
            # Where the dataset has numeric ids, a number is never a stem: mixing the two would pair wrong images.
            if isinstance(self._samples[0].image_id, int):
                return {self._ids[key]} if key in self._ids else set()
            return self._names.get(key, set())
        if key in self._ids:
            return {self._ids[key]}
        for ending in _path_endings(key):
            if ending in self._names:
                return self._names[ending]
        return self._names.get(int(key), set()) if key.isdecimal() else set()

    def find(self, key: Key, file: Path) -> int:
        """Return the index of the sample that `file` calls `key`. An unknown or ambiguous image is an error."""
        if key in self._index_by_key:
            return self._index_by_key[key]
        candidates = sorted(self._candidates(key))
        if not candidates:
            raise DiffdetError(f"{file} has results for the image {key!r}, which {self._advice(key)}")
        if len(candidates) > 1:
            first, second = (self._samples[index].image for index in candidates[:2])
            raise DiffdetError(f"in {file}, the image {key!r} could be {first} or {second}; name it with its folder")
        (index,) = candidates
        earlier = self._key_by_index.setdefault(index, key)
        if str(earlier).lower() != str(key).lower():
            raise DiffdetError(
                f"the results for {earlier!r} and for {key!r} would both count for {self._samples[index].image}; "
                "keep only those of this dataset's images"
            )
        self._index_by_key[key] = index
        return index

    def _advice(self, key: Key) -> str:
        """Return the end of the message for an unknown image: the likely cause, and the remedy."""
        if _DOTA_PATCH.fullmatch(str(key)):
            return "is a patch of a scene; merge the patches' results first, or give the patches as the dataset"
        first = self._samples[0]
        if isinstance(key, int) and first.image_id is None:
            return "no image is named after; give the COCO annotation file with these ids as the dataset"
        example = first.image_id if isinstance(key, int) else first.image.name
        return f"the dataset lacks (its first is {example!r}); check the dataset and --split"
