"""Engines as a cache: two `.engine` files and a record of what they were built from and for."""

import json
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ...data.files import write_bytes, write_json
from ...geometry.resize import padded
from .. import gpu, probe
from ..bundle import GRAPHS, Bundle, digest, read_checked
from ..calibrated import Variant
from ..sampling import Shape
from .library import library


class Profile(NamedTuple):
    """The largest inputs that an engine takes. Memory follows these limits."""

    batch: int
    boxes: int
    size: int

    @classmethod
    def of(cls, bundle: Bundle, batch: int = 1, boxes: int | None = None, size: int | None = None) -> "Profile":
        """The bundle's defaults where nothing is given, and always room for the probe."""
        return cls(batch, boxes or bundle.manifest.boxes, padded(size or bundle.manifest.resize.long_side)).fitting(
            probe.SHAPE
        )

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
    plugins: str | None  # None where pooling was inlined
    gpu: str | None  # None for TensorRT-RTX engines built without one, which run on any that it supports
    profile: Profile
    plugin_layers: int = 0
    files: dict[str, str] = field(default_factory=dict)  # graph to SHA-256 of its engine
    checked_on: tuple[str, ...] = ()  # GPUs on which the probe has passed

    @classmethod
    def wanted(cls, bundle: Bundle, precision: str, profile: Profile, plugins: bool) -> "Record":
        """The key of the engines that this machine would build."""
        graphs = Variant(bundle, precision).key
        return cls(graphs, precision, library().name, library().plugins if plugins else None, gpu.gpu_name(), profile)

    @property
    def stem(self) -> str:
        key = (self.graphs, self.precision, self.tensorrt, self.plugins, self.gpu, tuple(self.profile))
        return f"{self.precision}-{digest(repr(key).encode())[:16]}"

    def runs_as(self, wanted: "Record") -> bool:
        """Whether these engines load here and compute what `wanted` would, whatever their profile."""
        return replace(self, gpu=self.gpu or wanted.gpu, profile=wanted.profile).stem == wanted.stem


def building(bundle: Bundle) -> AbstractContextManager[object]:
    """Processes take turns to find, build and load a bundle's engines, so none sees another's half-written pair."""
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
        files = {graph: digest(plan) for graph, plan in plans.items()}
        engines = cls(bundle, bundle.derived("engines")[0], replace(record, files=files))
        for graph, plan in plans.items():
            write_bytes(engines.path(graph), plan)
        engines._write(engines.record)  # last, so a record never names files that are not there yet
        return engines

    @classmethod
    def stored(cls, bundle: Bundle) -> list["Engines"]:
        found = []
        for path in (path for folder in bundle.derived("engines") for path in sorted(folder.glob("*.json"))):
            try:
                fields = json.loads(path.read_bytes())
                record = Record(
                    **{**fields, "profile": Profile(**fields["profile"]), "checked_on": tuple(fields["checked_on"])}
                )
            except (KeyError, TypeError, ValueError):
                continue  # a cache entry that cannot be understood is a miss
            found.append(cls(bundle, path.parent, record))
        return found

    def _write(self, record: Record) -> None:
        write_json(self.folder / f"{record.stem}.json", {**asdict(record), "profile": record.profile._asdict()})

    def path(self, graph: str) -> Path:
        return self.folder / f"{graph}-{self.record.stem}.engine"

    @property
    def command(self) -> str:
        """The command that builds these engines again."""
        limits = " ".join(f"--max-{name} {limit}" for name, limit in self.record.profile._asdict().items())
        return f"{self.bundle.command('build')} --precision {self.record.precision} {limits}"

    def read(self, graph: str) -> bytes:
        return read_checked(self.path(graph), self.record.files.get(graph), f"run: {self.command}")

    def mark_checked(self, gpu_name: str) -> None:
        if os.access(self.folder, os.W_OK):  # otherwise the probe runs at every start
            self._write(replace(self.record, checked_on=(*self.record.checked_on, gpu_name)))

    def __str__(self) -> str:
        record, (batch, boxes, size) = self.record, self.record.profile
        pooling = f"{record.plugin_layers} plugin layers" if record.plugins else "pooling inlined as standard operators"
        about = f"{record.tensorrt}, {record.precision}, for {record.gpu or 'any RTX GPU'}; {pooling}"
        return "\n".join(
            [f"{about}; up to batch {batch}, {boxes} boxes, {size} px", *(str(self.path(g)) for g in GRAPHS)]
        )
