"""A bundle's folder: its hashed files, and where things that are derived from them are kept."""

import io
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...data.files import atomic_output, check_writable, is_empty_folder, user_cache
from ...errors import DiffdetError
from .manifest import MANIFEST, PROBE, WEIGHTS, Manifest, digest

if TYPE_CHECKING:
    from ...models.base import Model

BUILTIN = Path(__file__).parents[2] / "builtin"


def read_checked(path: Path, wanted: str | None, remedy: str) -> bytes:
    if not path.is_file():
        raise DiffdetError(f"{path} is missing; {remedy}")
    if digest(content := path.read_bytes()) != wanted:
        raise DiffdetError(f"{path} is damaged or was changed; {remedy}")
    return content


def is_unexported(path: Path) -> bool:
    """Whether this is a checkpoint of diffdet's or a training run's folder, and not a bundle or the remains of one."""
    if not path.is_dir():
        return path.is_file() and path.suffix.lower() == ".safetensors"
    return any(path.glob("*.safetensors")) and not (path / MANIFEST).exists() and not (path / PROBE).exists()


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path | None = None) -> "Bundle":
        """Read a bundle's manifest; with no path, the built-in model's."""
        path = BUILTIN if path is None else Path(path)
        if is_unexported(path):
            raise cls.needs_export(path, "this operation")
        if not (path / MANIFEST).is_file():
            cause = f"has no {MANIFEST}" if path.is_dir() else "is a file" if path.exists() else "does not exist"
            raise DiffdetError(f"the bundle {path} {cause}; name a folder made by 'diffdet export'")
        bundle = cls(path, Manifest.read(path))
        bundle._check_shapes()
        return bundle

    @staticmethod
    def needs_export(path: Path, subject: str) -> DiffdetError:
        """The error for when `subject` needs graphs, and the model at `path` has none."""
        command = f"diffdet export {shlex.quote(str(path))} --out BUNDLE"
        return DiffdetError(f"{subject} needs an exported bundle, and {path} holds only weights; run: {command}")

    def _check_shapes(self) -> None:
        """Refuse a manifest that does not fit the model. The probe tells its shapes, even without the graphs."""
        with np.load(io.BytesIO(self.read(PROBE))) as probe:
            _, boxes, classes = probe["scores"].shape
            state_shape = probe["state"].shape[2:]
        manifest, path = self.manifest, self.path / MANIFEST
        if len(manifest.classes) != classes:
            raise DiffdetError(f"{path} names {len(manifest.classes)} classes, but the model has {classes}; correct it")
        if manifest.state_shape != state_shape:
            raise DiffdetError(f"{path} is damaged ('state_shape' must be {list(state_shape)}); correct it")
        if manifest.learnt_boxes and manifest.boxes != boxes:
            raise DiffdetError(f"{path} is damaged ('boxes' must be {boxes}, since they are learnt); correct it")

    @staticmethod
    def check_free(path: Path) -> None:
        """Refuse a place where `write` would fail, before the work of exporting."""
        if not is_empty_folder(path):
            raise DiffdetError(f"{path} already exists; remove it, or choose another --out")
        check_writable(path / MANIFEST)

    @classmethod
    def write(cls, path: Path, manifest: Manifest, files: dict[str, bytes]) -> "Bundle":
        """Create the folder, whole or not at all."""
        manifest = replace(manifest, files={name: digest(content) for name, content in files.items()})
        with atomic_output(path) as draft:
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

    def model(self) -> "Model":
        """A new copy of the PyTorch model, on the CPU and in eval mode."""
        from ...models.checkpoint import Checkpoint

        self.read(WEIGHTS)  # checks the hash
        return Checkpoint.read(self.path / WEIGHTS).model

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        """One of the bundle's files, checked against its hash."""
        return read_checked(self.path / name, self.manifest.files.get(name), "copy or export the bundle again")
