"""YOLO datasets: a YAML file or classes.txt for the names, and `labels/` in the place of `images/`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ...errors import DiffdetError
from ..files import read_text
from ..images import open_image
from ..sources import IMAGES, absolute, listing
from .names import read_class_names
from .sample import Sample
from .text import read_yolo

YAML = (".yaml", ".yml")


def _settings(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path, 4 << 20), yaml.BaseLoader)  # all text, so a class "no" stays "no"
    except (yaml.YAMLError, RecursionError) as error:
        raise DiffdetError(f"{path} is not valid YAML ({' '.join(str(error).split())}); repair it") from None
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def descriptions(folder: Path) -> list[Path]:
    """The YAML files in a folder that name classes."""
    return [path for path in listing(folder, YAML) if "names" in _settings(path)]


def _names(path: Path) -> dict[int, str]:
    if path.suffix.lower() not in YAML:
        return dict(enumerate(read_class_names(path)))
    names = _settings(path).get("names")
    names = dict(enumerate(names)) if isinstance(names, list) else names
    pairs = list(names.items()) if isinstance(names, dict) else []
    if not pairs or not all(str(label).isdecimal() and isinstance(name, str) and name.strip() for label, name in pairs):
        raise DiffdetError(f"{path} does not give each class a number and a name; write 'names: [a, b]'")
    return {int(label): name.strip() for label, name in pairs}


def names_near(labels: Path) -> dict[int, str] | None:
    """The class names for a folder of text labels, from it or the two folders above; None if it is not YOLO's."""
    for folder in (absolute(labels), *absolute(labels).parents[:2]):
        found = descriptions(folder) or [p for p in listing(folder, [".txt"]) if p.name.lower() == "classes.txt"]
        if found:
            names = [_names(path) for path in found]
            if any(other != names[0] for other in names):
                raise DiffdetError(
                    f"the YAML files in {folder} name different classes; give one of them as the dataset"
                )
            return names[0]
    return None


def labels_folder(images: Path) -> Path:
    """YOLO's rule: the last `images` in the path becomes `labels`."""
    for part in (images, *images.parents):
        if part.name.lower() == "images":
            twin = next((p for p in part.parent.iterdir() if p.name.lower() == "labels"), part.with_name("labels"))
            return twin / images.relative_to(part)
    return images


def read_samples(pairs: Sequence[tuple[Path, Path | None]], names: Mapping[int, str]) -> list[Sample]:
    """An image without a label file shows no objects."""
    if not any(labels for _, labels in pairs):
        raise DiffdetError(f"no image in {pairs[0][0].parent} has a label file; put them in labels/ beside images/")
    shapes = (open_image(image).shape for image, _ in pairs)
    return [
        Sample.of(image, read_yolo(labels, names, shape) if labels else [])
        for (image, labels), shape in zip(pairs, shapes, strict=True)
    ]


def _locate(path: Path, root: str, entry: str) -> Path:
    """`path:` often names a place on its author's machine, and Roboflow starts each entry with a needless "../"."""
    entry = entry.replace("\\", "/")
    places = path.parent / root / entry, path.parent / entry, path.parent / entry.removeprefix("../")
    if found := next((place for place in places if place.exists()), None):
        return found
    raise DiffdetError(f"{path} names {entry}, which does not exist in {path.parent}; correct it")


def read_description(path: Path, splits: Sequence[str]) -> list[Sample]:
    """The first of `splits` that a YAML file has."""
    settings, names = _settings(path), _names(path)
    if not (entries := next((settings[split] for split in splits if settings.get(split)), None)):
        raise DiffdetError(f"{path} has no split {splits[0]!r}; choose another --split")
    images: list[Path] = []
    for entry in entries if isinstance(entries, list) else [entries]:
        place = _locate(path, str(settings.get("path", "")), str(entry))
        if place.is_dir():
            images += [image for folder in sorted([place, *place.glob("**/")]) for image in listing(folder, IMAGES)]
        else:
            images += [_locate(place, "", line.strip()) for line in read_text(place).splitlines() if line.strip()]
    if not (images := list(dict.fromkeys(map(absolute, images)))):
        raise DiffdetError(f"the split {splits[0]!r} of {path} holds no images; correct it")
    folders = {folder: labels_folder(folder) for folder in {image.parent for image in images}}
    texts = {(own, p.stem): p for own, twin in folders.items() if twin.is_dir() for p in listing(twin, [".txt"])}
    return read_samples([(image, texts.get((image.parent, image.stem))) for image in images], names)
