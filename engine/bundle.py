"""The bundle: a movable folder of graphs, weights and a probe, described by its manifest."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..data.files import check_writable, staged, write_json
from ..errors import DiffdetError, first_line
from ..geometry.resize import Resize

FORMAT = 1
BUILTIN = Path(__file__).parent.parent / "builtin"
MANIFEST, PROBE, WEIGHTS = "manifest.json", "probe.npz", "model.safetensors"
GRAPHS = {"backbone": "backbone.onnx", "head": "head.onnx"}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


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
            if (version := fields.pop("format")) != FORMAT:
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
            write_json(draft / MANIFEST, {"format": FORMAT, **asdict(manifest)})
            for name, content in files.items():
                (draft / name).write_bytes(content)
        return cls(path, manifest)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        """One of the bundle's files, checked against its hash."""
        if not self.has(name):
            raise DiffdetError(f"{self.path / name} is missing; copy or export the bundle again")
        content = (self.path / name).read_bytes()
        if digest(content) != self.manifest.files.get(name):
            raise DiffdetError(f"{self.path / name} is damaged or was changed; copy or export the bundle again")
        return content
