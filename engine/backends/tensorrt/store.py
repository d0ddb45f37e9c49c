"""Engines as a cache: `.engine` files, and a record of what they were built from and for."""

import json
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from filelock import FileLock

from ....data.files import write_bytes, write_json
from ....geometry.resize import padded
from ...bundle import Bundle, Variant, digest, read_checked
from ...checks import probe
from ...cuda import driver
from ...graphs.plan import KERNEL, PLUGIN, Pooling
from ...settings import boxes_for
from ..interface import Shape
from .library import OLDEST_GPU_OF_PORTABLE_ENGINES, library

Plan: TypeAlias = tuple[str | Pooling, ...]
"""The names of engines, and the launches of our kernels between them, in order."""


class Profile(NamedTuple):
    """The largest inputs that an engine takes. Memory follows these limits."""

    batch: int
    boxes: int
    size: int

    @classmethod
    def of(cls, bundle: Bundle, batch: int = 1, boxes: int | None = None, size: int | None = None) -> "Profile":
        """The bundle's defaults where nothing is given, and always room for the probe."""
        if boxes:
            bundle.manifest.check_boxes(boxes)
        side = padded(size or bundle.manifest.resize.long_side)
        return cls(batch, boxes or boxes_for(bundle.manifest, (side, side)), side).fitting(probe.SHAPE)

    def holds(self, shape: Shape) -> bool:
        return self.fitting(shape) == self

    def fitting(self, shape: Shape) -> "Profile":
        """The smallest profile that holds this one and `shape`."""
        return Profile(
            max(self.batch, shape.batch), max(self.boxes, shape.boxes), max(self.size, shape.height, shape.width)
        )


@dataclass(frozen=True)
class Record:
    """The fields up to `profile` are the cache's key."""

    graphs: str  # a hash of both, and of what calibration changed in them
    precision: str
    tensorrt: str
    route: str  # by which pooling runs
    plugin: str | None  # the library's version, on the route through it
    gpu: str | None  # None for TensorRT-RTX engines built without one
    profile: Profile
    head: Plan = ()  # one step
    fused_head: Plan = ()  # the same with the fused kernel, if it takes this model
    files: dict[str, str] = field(default_factory=dict)  # the name and SHA-256 of each engine or kernel's weights
    checked_on: dict[str, bool] = field(default_factory=dict)  # GPUs that passed the probe; true where fusing won

    @classmethod
    def wanted(cls, bundle: Bundle, precision: str, profile: Profile, route: str | None) -> "Record":
        """The key of the engines that this machine would build, by default through the plugin if it has one."""
        trt = library()
        route = route or (PLUGIN if trt.plugin_version else KERNEL)
        plugin = trt.plugin_version if route == PLUGIN else None
        return cls(Variant(bundle, precision).key, precision, trt.name, route, plugin, driver.gpu_name(), profile)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Record":
        plans = {
            name: tuple(part if isinstance(part, str) else Pooling.from_json(part) for part in fields[name])
            for name in ("head", "fused_head")
        }
        return cls(**{**fields, **plans, "profile": Profile(**fields["profile"])})

    @property
    def stem(self) -> str:
        key = (self.graphs, self.precision, self.tensorrt, self.route, self.plugin, self.gpu, tuple(self.profile))
        return f"{self.precision}-{digest(repr(key).encode())[:16]}"

    def runs_as(self, wanted: "Record") -> bool:
        """Whether these engines load here and compute what `wanted` would, whatever their profile."""
        here, built_for = driver.first_gpu(), self.gpu
        if built_for is None and here and here.capability >= OLDEST_GPU_OF_PORTABLE_ENGINES:
            built_for = here.name
        return replace(self, gpu=built_for, profile=wanted.profile).stem == wanted.stem


def building(bundle: Bundle) -> AbstractContextManager[object]:
    """Processes take turns to find, build and load a bundle's engines, so none sees another's half-written set."""
    folder = bundle.derived("engines")[0]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return nullcontext()  # a read-only system can only load
    return FileLock(folder.resolve() / ".lock", is_singleton=True)


@dataclass(frozen=True)
class Engines:
    bundle: Bundle
    folder: Path
    record: Record

    @classmethod
    def save(cls, bundle: Bundle, record: Record, plans: dict[str, bytes]) -> "Engines":
        files = {name: digest(plan) for name, plan in plans.items()}
        engines = cls(bundle, bundle.derived("engines")[0], replace(record, files=files))
        for name, plan in plans.items():
            write_bytes(engines.path(name), plan)
        engines._write(engines.record)  # last, so a record never names files that are not there yet
        return engines

    @classmethod
    def stored(cls, bundle: Bundle) -> list["Engines"]:
        found = []
        for path in (path for folder in bundle.derived("engines") for path in sorted(folder.glob("*.json"))):
            try:
                record = Record.from_json(json.loads(path.read_bytes()))
            except (KeyError, TypeError, ValueError):
                continue  # a cache entry that cannot be understood is a miss
            found.append(cls(bundle, path.parent, record))
        return found

    def _write(self, record: Record) -> None:
        write_json(self.folder / f"{record.stem}.json", {**asdict(record), "profile": record.profile._asdict()})

    def path(self, name: str) -> Path:
        is_engine = name in ("backbone", *self.record.head, *self.record.fused_head)
        return self.folder / f"{name}-{self.record.stem}.{'engine' if is_engine else 'weights'}"

    @property
    def command(self) -> str:
        """The command that builds these engines again."""
        profile = self.record.profile._asdict()
        if self.bundle.manifest.learnt_boxes:
            del profile["boxes"]
        limits = " ".join(f"--max-{name} {limit}" for name, limit in profile.items())
        return f"{self.bundle.command('build')} --precision {self.record.precision} {limits}"

    def read(self, name: str) -> bytes:
        return read_checked(self.path(name), self.record.files.get(name), f"run: {self.command}")

    def mark_checked(self, gpu_name: str, fused: bool) -> None:
        if os.access(self.folder, os.W_OK):  # otherwise the probe runs at every start
            self._write(replace(self.record, checked_on={**self.record.checked_on, gpu_name: fused}))

    def __str__(self) -> str:
        record, (batch, boxes, size) = self.record, self.record.profile
        pooling = f"pooling by {record.route}" + (", between the head's engines" if record.route == KERNEL else "")
        if record.fused_head:
            pooling += ", with and without the fused kernel (the first run picks the faster)"
        about = f"{record.tensorrt}, {record.precision}, for {record.gpu or 'any RTX GPU from Ampere on'}; {pooling}"
        paths = (str(self.path(name)) for name in record.files)
        return "\n".join([f"{about}; up to batch {batch}, {boxes} boxes, {size} px", *paths])
