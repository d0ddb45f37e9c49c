"""The cache of built engines: `.engine` files, and a JSON file that says what they were built from and for."""

import json
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from filelock import FileLock

from ....data.files import write_bytes, write_json
from ....errors import plural
from ....geometry.resize import padded
from ...bundle import Bundle, BundleAtPrecision, digest, read_checked
from ...checks import probe
from ...cuda import driver
from ...graphs.plan import KERNEL, PLUGIN, Pooling
from ...settings import boxes_for
from ..interface import Shape
from .library import OLDEST_GPU_OF_PORTABLE_ENGINES, library

Pipeline: TypeAlias = tuple[str | Pooling, ...]
"""What runs for one graph, in order: engines, by their names, and the launches of RoIAlign between them."""


class Profile(NamedTuple):
    """The largest inputs that an engine accepts. Its memory grows with these limits."""

    batch: int
    boxes: int
    size: int  # the longest side of the canvas, in pixels

    @classmethod
    def of(cls, bundle: Bundle, batch: int = 1, boxes: int | None = None, size: int | None = None) -> "Profile":
        """Return these limits, or the bundle's defaults where none is given. The probe image always fits."""
        if boxes:
            bundle.manifest.check_boxes(boxes)
        side = padded(size or bundle.manifest.resize.long_side)
        return cls(batch, boxes or boxes_for(bundle.manifest, (side, side)), side).extended_to(probe.SHAPE)

    def covers(self, shape: Shape) -> bool:
        """Return whether `shape` is within these limits."""
        return self.extended_to(shape) == self

    def extended_to(self, shape: Shape) -> "Profile":
        """Return the smallest profile that covers both this one and `shape`."""
        return Profile(
            batch=max(self.batch, shape.batch),
            boxes=max(self.boxes, shape.boxes),
            size=max(self.size, shape.height, shape.width),
        )


def _pipeline_from_json(parts: list[Any]) -> Pipeline:
    return tuple(part if isinstance(part, str) else Pooling.from_json(part) for part in parts)


@dataclass(frozen=True)
class EngineMetadata:
    """The content of the JSON file beside a set of engines. The fields up to `profile` are the cache's key."""

    graphs: str  # a hash of both graphs, and of what calibration changed in them
    precision: str
    tensorrt: str  # its edition and version
    route: str  # how RoIAlign runs: PLUGIN, KERNEL or STANDARD
    plugin: str | None  # the plugin library's version, if the route is PLUGIN
    gpu: str | None  # None for TensorRT-RTX engines that were built without a GPU
    profile: Profile
    head: Pipeline = ()  # one DDIM step
    fused_head: Pipeline = ()  # the same with the fused kernel; empty if that does not support the model
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each engine and weights file, by name
    # The GPUs on which the engines passed the probe, each with whether the fused head is the one to use there.
    checked_on: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def for_this_machine(cls, bundle: Bundle, precision: str, profile: Profile, route: str | None) -> "EngineMetadata":
        """Return the key of the engines that would be built here. The default route is the plugin, if it is usable."""
        trt = library()
        if route is None:
            route = PLUGIN if trt.plugin_version else KERNEL
        plugin = trt.plugin_version if route == PLUGIN else None
        return cls(
            BundleAtPrecision(bundle, precision).key, precision, trt.name, route, plugin, driver.gpu_name(), profile
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "EngineMetadata":
        return replace(
            cls(**fields),
            profile=Profile(**fields["profile"]),
            head=_pipeline_from_json(fields["head"]),
            fused_head=_pipeline_from_json(fields["fused_head"]),
        )

    @property
    def stem(self) -> str:
        """The part of the files' names that stands for the key."""
        key = (self.graphs, self.precision, self.tensorrt, self.route, self.plugin, self.gpu, tuple(self.profile))
        return f"{self.precision}-{digest(repr(key).encode())[:16]}"

    def is_compatible(self, wanted: "EngineMetadata") -> bool:
        """Return whether these engines load on this GPU and compute what `wanted` would. Profiles are not compared."""
        gpu = driver.first_gpu()
        built_for = self.gpu
        if built_for is None and gpu and gpu.capability >= OLDEST_GPU_OF_PORTABLE_ENGINES:
            built_for = gpu.name
        return replace(self, gpu=built_for, profile=wanted.profile).stem == wanted.stem


def build_lock(bundle: Bundle) -> AbstractContextManager[object]:
    """Return the lock to hold while finding, building or loading engines, so that no process sees half a set."""
    folder = bundle.derived("engines")[0]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return nullcontext()  # a read-only system can only load
    return FileLock(folder.resolve() / ".lock", is_singleton=True)


def build_command(bundle: Bundle, metadata: EngineMetadata) -> str:
    """Return the command line that builds the engines that `metadata` describes."""
    limits = metadata.profile._asdict()
    if bundle.manifest.learnt_boxes:
        del limits["boxes"]
    options = " ".join(f"--max-{name} {limit}" for name, limit in limits.items())
    return f"{bundle.command('build')} --precision {metadata.precision} {options}"


@dataclass(frozen=True)
class StoredEngines:
    """One set of engines on disk: the backbone, and the parts of the head with and without the fused kernel."""

    bundle: Bundle
    folder: Path
    metadata: EngineMetadata

    @classmethod
    def save(cls, bundle: Bundle, metadata: EngineMetadata, contents: dict[str, bytes]) -> "StoredEngines":
        """Write each engine and weights file in `contents`, and then the metadata with their hashes."""
        hashes = {name: digest(content) for name, content in contents.items()}
        engines = cls(bundle, bundle.derived("engines")[0], replace(metadata, files=hashes))
        for name, content in contents.items():
            write_bytes(engines.path(name), content)
        engines._write_metadata(engines.metadata)  # last, so that it never names files that are not there yet
        return engines

    @classmethod
    def find_all(cls, bundle: Bundle) -> list["StoredEngines"]:
        """Return every set in the bundle and in the user's cache for it, whether or not it can run here."""
        sets = []
        for folder in bundle.derived("engines"):
            for path in sorted(folder.glob("*.json")):
                try:
                    metadata = EngineMetadata.from_json(json.loads(path.read_bytes()))
                except (KeyError, TypeError, ValueError):
                    continue  # a cache entry that cannot be understood is a miss
                sets.append(cls(bundle, folder, metadata))
        return sets

    def _write_metadata(self, metadata: EngineMetadata) -> None:
        write_json(self.folder / f"{metadata.stem}.json", {**asdict(metadata), "profile": metadata.profile._asdict()})

    def path(self, name: str) -> Path:
        """Return the path of an engine, such as "backbone", or of the fused kernel's weights."""
        is_engine = name in ("backbone", *self.metadata.head, *self.metadata.fused_head)
        suffix = "engine" if is_engine else "weights"
        return self.folder / f"{name}-{self.metadata.stem}.{suffix}"

    def read(self, name: str) -> bytes:
        """Return a file's content. Raise DiffdetError if it is missing or does not match its hash."""
        remedy = f"run: {build_command(self.bundle, self.metadata)}"
        return read_checked(self.path(name), self.metadata.files.get(name), remedy)

    def mark_checked(self, gpu_name: str, fused: bool) -> None:
        """Store that the engines passed the probe on this GPU, and whether to use the fused head there."""
        if os.access(self.folder, os.W_OK):  # otherwise the probe runs at every start
            checked_on = {**self.metadata.checked_on, gpu_name: fused}
            self._write_metadata(replace(self.metadata, checked_on=checked_on))

    def __str__(self) -> str:
        metadata = self.metadata
        gpu = metadata.gpu or "any RTX GPU from Ampere on"
        pooling = f"pooling by {metadata.route}"
        if metadata.route == KERNEL:
            pooling += ", between the head's engines"
        if metadata.fused_head:
            pooling += ", with and without the fused kernel (the first run picks the faster)"
        batch, boxes, size = metadata.profile
        limits = f"up to {plural(batch, 'image')} in a batch, {boxes} boxes and {size} pixels a side"
        paths = [str(self.path(name)) for name in metadata.files]
        return "\n".join([f"{metadata.tensorrt}, {metadata.precision}, for {gpu}; {pooling}; {limits}", *paths])
