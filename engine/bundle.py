"""The bundle: a movable folder of graphs, weights and a probe, described by its manifest."""

import hashlib
import json
import os
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ..data.files import check_writable, staged, user_cache, write_json
from ..errors import DiffdetError, first_line
from ..geometry.resize import Resize

FORMAT = 2
BUILTIN = Path(__file__).parent.parent / "builtin"
MANIFEST, PROBE, WEIGHTS = "manifest.json", "probe.npz", "model.safetensors"
GRAPHS = {"backbone": "backbone.onnx", "head": "head.onnx"}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_checked(path: Path, wanted: str | None, remedy: str) -> bytes:
    if not path.is_file():
        raise DiffdetError(f"{path} is missing; {remedy}")
    if digest(content := path.read_bytes()) != wanted:
        raise DiffdetError(f"{path} is damaged or was changed; {remedy}")
    return content


@dataclass(frozen=True)
class Manifest:
    """All that the runner knows of a model."""

    family: str
    classes: tuple[str, ...]
    resize: Resize
    state_shape: tuple[int, ...]  # of one box
    timesteps: int  # of the cosine schedule; 0 for a model that makes one pass
    steps: int  # the default
    boxes: int  # the default
    nms: float
    joint_top: bool  # NMS takes the best pairs of all steps together, not of each step
    clip: str  # to the image: "none", "corners" of upright boxes, or the "fields" cx, cy, w and h
    files: dict[str, str]  # name to SHA-256
    ensemble: str = "all"  # the default
    precisions: dict[str, str] = field(default_factory=dict)  # the default on each back end that has one saved
    score: float = 0.3  # the default threshold
    cross_class_nms: float | None = None  # above this IoU a detection also suppresses a weaker one of another class
    fixed_boxes: bool = False  # a user chose `boxes`, so it does not follow the image

    @property
    def upright(self) -> bool:
        return self.clip == "corners"

    @property
    def graphs(self) -> str:
        """One hash of both graphs, by which all that is derived from them is keyed."""
        return digest("".join(self.files.get(name, "") for name in GRAPHS.values()).encode())

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path | None = None) -> "Bundle":
        """Read a bundle's manifest; with no path, the built-in model's."""
        path = BUILTIN if path is None else Path(path)
        if not (path / MANIFEST).is_file():
            cause = f"has no {MANIFEST}" if path.is_dir() else "is a file" if path.exists() else "does not exist"
            raise DiffdetError(f"the bundle {path} {cause}; name a folder made by 'diffdet export'")
        try:
            fields = json.loads((path / MANIFEST).read_bytes())
            version = fields.pop("format")
            if version == 1:  # only `report --save-default` saved a precision, and it chose the boxes with it
                fields["fixed_boxes"] = bool(fields.get("precisions"))
            elif version != FORMAT:
                raise DiffdetError(f"{path} has bundle format {version}; upgrade diffdet to read it")
            typed = {name: tuple(fields[name]) for name in ("classes", "state_shape")}
            manifest = Manifest(
                **{**fields, **typed, "resize": Resize(**fields["resize"]), "files": dict(fields["files"])}
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DiffdetError(
                f"{path / MANIFEST} is damaged ({first_line(error)}); export the bundle again"
            ) from error
        return cls(path, manifest)

    @staticmethod
    def check_free(path: Path) -> None:
        """Refuse a place where `write` would fail, before the work of exporting."""
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise DiffdetError(f"{path} already exists; remove it, or choose another --out")
        check_writable(path / MANIFEST)

    @classmethod
    def write(cls, path: Path, manifest: Manifest, files: dict[str, bytes]) -> "Bundle":
        """Create the folder, whole or not at all."""
        manifest = replace(manifest, files={name: digest(content) for name, content in files.items()})
        with staged(path) as draft:
            manifest.write(draft)
            for name, content in files.items():
                (draft / name).write_bytes(content)
        return cls(path, manifest)

    @property
    def writable(self) -> bool:
        return self.path != BUILTIN and os.access(self.path, os.W_OK)

    def derived(self, name: str) -> list[Path]:
        """Where a folder of things made from this bundle may be: in it, or in the cache. New ones go to the first."""
        own, cache = self.path / name, user_cache() / self.manifest.graphs[:16] / name
        return [own, cache] if self.writable else [cache, own]

    def command(self, verb: str) -> str:
        """The start of a command on this bundle."""
        return f"diffdet {verb}" + ("" if self.path == BUILTIN else f" {shlex.quote(str(self.path))}")

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        """One of the bundle's files, checked against its hash."""
        return read_checked(self.path / name, self.manifest.files.get(name), "copy or export the bundle again")
