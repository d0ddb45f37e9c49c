"""Find the sidecars of an image: the files beside it that give its mask, no-data value or georeference."""

import os
from pathlib import Path


def _existing(image: Path, names: list[tuple[str, str]]) -> list[Path]:
    """Return the files beside `image` that exist, of those named by a base and an ending in lower or upper case.

    Unlike pathlib, `os.path.isfile` does not raise for a name that is too long.
    """
    paths = (image.with_name(base + case) for base, ending in names for case in (ending.lower(), ending.upper()))
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113


def mask_file(image: Path) -> Path | None:
    return next(iter(_existing(image, [(image.name, ".msk")])), None)


def metadata_file(image: Path) -> Path | None:
    return next(iter(_existing(image, [(image.name, ".aux.xml")])), None)


def erdas_files(image: Path) -> list[Path]:
    return _existing(image, [(image.name, ".aux"), (image.stem, ".aux")])


def sidecars(image: Path) -> list[Path]:
    """Return all of an image's sidecars that can change its results."""
    suffix = image.suffix
    # The world file of "a.tif" is "a.tfw", "a.tifw" or "a.wld".
    world_files = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    names = [(image.stem, ending) for ending in (*world_files, ".tab", ".xml", ".rpb", ".rpc", "_rpc.txt")]
    return _existing(image, [(image.name, ".msk"), (image.name, ".aux.xml"), *names]) + erdas_files(image)
