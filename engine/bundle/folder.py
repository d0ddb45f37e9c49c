"""A bundle's folder: its hashed files, and where the files that are derived from them are kept."""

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


def read_checked(path: Path, sha256: str | None, remedy: str) -> bytes:
    """Return a file's content. If it is missing or has another hash, raise an error that ends with the `remedy`."""
    if not path.is_file():
        raise DiffdetError(f"{path} is missing; {remedy}")
    content = path.read_bytes()
    if digest(content) != sha256:
        raise DiffdetError(f"{path} is damaged or was changed; {remedy}")
    return content


def is_unexported(path: Path) -> bool:
    """Return whether `path` is a diffdet checkpoint or a training run, and not a bundle or the remains of one."""
    if not path.is_dir():
        return path.is_file() and path.suffix.lower() == ".safetensors"
    return any(path.glob("*.safetensors")) and not (path / MANIFEST).exists() and not (path / PROBE).exists()


@dataclass(frozen=True)
class Bundle:
    """An exported model: a folder of ONNX graphs, weights and a probe. Get one from `Bundle.open`.

    Attributes:
        path: The folder.
        manifest: What the folder's `manifest.json` says about the model.
    """

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path | None = None) -> "Bundle":
        """Open a bundle. Its manifest and probe are checked now, and each other file when it is read.

        Args:
            path: A folder made by `diffdet export`; by default the built-in model's.

        Returns:
            The bundle.

        Raises:
            DiffdetError: The path is not a bundle, the bundle is damaged, or its format is newer than this diffdet.
        """
        path = BUILTIN if path is None else Path(path)
        if is_unexported(path):
            raise cls.needs_export(path, "this operation")
        if not (path / MANIFEST).is_file():
            if path.is_dir():
                cause = f"has no {MANIFEST}"
            elif path.exists():
                cause = "is a file"
            else:
                cause = "does not exist"
            raise DiffdetError(f"the bundle {path} {cause}; name a folder made by 'diffdet export'")
        bundle = cls(path, Manifest.read(path))
        bundle._check_shapes()
        return bundle

    @staticmethod
    def needs_export(path: Path, subject: str) -> DiffdetError:
        """Return the error to raise when `subject` needs graphs, and the model at `path` has none."""
        command = f"diffdet export {shlex.quote(str(path))} --out BUNDLE"
        return DiffdetError(f"{subject} needs an exported bundle, and {path} holds only weights; run: {command}")

    def _check_shapes(self) -> None:
        """Refuse a manifest that does not fit the model. The probe gives the shapes, even without the graphs."""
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
        """Raise if `write` would fail at this path. Call it before the work of exporting."""
        if not is_empty_folder(path):
            raise DiffdetError(f"{path} already exists; remove it, or choose another --out")
        check_writable(path / MANIFEST)

    @classmethod
    def write(cls, path: Path, manifest: Manifest, files: dict[str, bytes]) -> "Bundle":
        """Create a bundle's folder, whole or not at all, from a manifest and each file's name and content."""
        manifest = replace(manifest, files={name: digest(content) for name, content in files.items()})
        with atomic_output(path) as draft:
            manifest.write(draft)
            for name, content in files.items():
                (draft / name).write_bytes(content)
        return cls(path, manifest)

    @property
    def writable(self) -> bool:
        """Whether derived files may go into the bundle's folder. The built-in model's go to the user's cache."""
        return self.path != BUILTIN and os.access(self.path, os.W_OK)

    def derived(self, name: str) -> list[Path]:
        """Return where a folder of derived files, such as "engines", may be: in the bundle or in the cache.

        Look in both. Write new files to the first.
        """
        in_bundle = self.path / name
        in_cache = user_cache() / self.manifest.graphs_hash[:16] / name
        return [in_bundle, in_cache] if self.writable else [in_cache, in_bundle]

    def command(self, verb: str) -> str:
        """Return the start of a command line for this bundle, such as "diffdet calibrate my-bundle"."""
        if self.path == BUILTIN:
            return f"diffdet {verb}"
        return f"diffdet {verb} {shlex.quote(str(self.path))}"

    def model(self) -> "Model":
        """Return a new copy of the PyTorch model, on the CPU and in eval mode. This needs PyTorch."""
        from ...models.checkpoint import Checkpoint

        self.read(WEIGHTS)  # checks the hash
        return Checkpoint.read(self.path / WEIGHTS).model

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        """Read one of the bundle's files.

        Args:
            name: The file's name, such as "head.onnx".

        Returns:
            Its content.

        Raises:
            DiffdetError: The file is missing, or does not have the hash that the manifest gives.
        """
        return read_checked(self.path / name, self.manifest.files.get(name), "copy or export the bundle again")
