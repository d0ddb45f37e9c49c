"""The files beside an image that give its mask, its no-data value or its place on Earth."""

import os
from pathlib import Path


def _existing(image: Path, names: list[tuple[str, str]]) -> list[Path]:
    """Each name is a base and an ending, which may be in capitals. A name that is too long does not exist."""
    paths = (image.with_name(base + case) for base, ending in names for case in (ending.lower(), ending.upper()))
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113


def mask_file(image: Path) -> Path | None:
    return next(iter(_existing(image, [(image.name, ".msk")])), None)


def metadata_file(image: Path) -> Path | None:
    return next(iter(_existing(image, [(image.name, ".aux.xml")])), None)


def erdas_files(image: Path) -> list[Path]:
    return _existing(image, [(image.name, ".aux"), (image.stem, ".aux")])


def sidecars(image: Path) -> list[Path]:
    """All that can change a result."""
    suffix = image.suffix
    world_files = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    names = [(image.stem, ending) for ending in (*world_files, ".tab", ".xml", ".rpb", ".rpc", "_rpc.txt")]
    return _existing(image, [(image.name, ".msk"), (image.name, ".aux.xml"), *names]) + erdas_files(image)
