"""What `diffdet calibrate` stores, and the graphs that each precision starts from."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ...data.files import atomic_output, check_writable, write_json
from ...errors import DiffdetError, first_line
from .folder import Bundle, read_checked
from .manifest import GRAPHS, digest

FORMAT = 1
FOLDER, RECORD = "calibrated", "calibration.json"
_FP32_KEY = "wide"  # the record's name for `fp32_tensors`


def int8_file(graph: str, cpu: bool) -> str:
    return f"{graph}.int8{'-cpu' if cpu else ''}.onnx"


@dataclass(frozen=True)
class Calibration:
    graphs: str  # the hash of the graphs that it was made from
    method: str
    images: int  # that gave the ranges
    held_out: int  # that measured the loss
    loss: float  # in percent; see `checks.detections`
    kept: list[str]  # blocks in floating point
    int8_share: float  # of the multiply-accumulates
    fp32_tensors: dict[str, list[str]]  # by graph, the tensors that need FP32
    probe_errors: dict[str, float]  # of the simulated INT8 engines
    files: dict[str, str] = field(default_factory=dict)  # name to SHA-256

    @staticmethod
    def folder_for(bundle: Bundle) -> Path:
        """Where a new one goes. Ask before the work, as this refuses a place that would fail."""
        folder = bundle.derived(FOLDER)[0]
        if folder.exists() and not (folder / RECORD).is_file():
            raise DiffdetError(f"{folder} is in the way, and is not a calibration; move it")
        check_writable(folder / RECORD)
        return folder

    def write(self, bundle: Bundle, files: Mapping[str, bytes]) -> "Calibration":
        """Replace the bundle's calibration, wholly or not at all."""
        stored = replace(self, files={name: digest(content) for name, content in files.items()})
        with atomic_output(self.folder_for(bundle), replace_folder=True) as draft:
            record = {"format": FORMAT, **asdict(stored)}
            record[_FP32_KEY] = record.pop("fp32_tensors")
            write_json(draft / RECORD, record)
            for name, content in files.items():
                (draft / name).write_bytes(content)
        return stored


@dataclass(frozen=True)
class Variant:
    """A bundle at one precision."""

    bundle: Bundle
    precision: str

    @property
    def _remedy(self) -> str:
        return f"run: {self.bundle.command('calibrate')} --images DIR"

    @property
    def folder(self) -> Path | None:
        """Of the calibration, if there is one."""
        return next((folder for folder in self.bundle.derived(FOLDER) if (folder / RECORD).is_file()), None)

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        """FP32 uses none, FP16 any that there is, and INT8 needs one."""
        if self.precision == "fp32" or not (folder := self.folder):
            if self.precision == "int8":
                raise DiffdetError(f"int8 needs a calibration, and {self.bundle.path} has none; {self._remedy}")
            return None
        try:
            fields = json.loads((folder / RECORD).read_bytes())
            if (version := fields.pop("format")) != FORMAT:
                raise DiffdetError(f"{folder} has calibration format {version}; upgrade diffdet to read it")
            fields["fp32_tensors"] = fields.pop(_FP32_KEY)
            found = Calibration(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DiffdetError(f"{folder / RECORD} is damaged ({first_line(error)}); {self._remedy}") from error
        if found.graphs != self.bundle.manifest.graphs:
            raise DiffdetError(f"{folder} was made for other graphs; {self._remedy}")
        if self.precision == "int8" and not found.int8_share:
            raise DiffdetError(f"calibration found no block that is safe in INT8; {self._remedy} --tolerance PERCENT")
        return found

    def graph(self, name: str, cpu: bool = False) -> bytes:
        """In FP32; for INT8, with Q/DQ nodes placed for TensorRT or for the `cpu`."""
        if self.precision != "int8" or not (self.calibration and self.folder):
            return self.bundle.read(GRAPHS[name])
        file = int8_file(name, cpu)
        return read_checked(self.folder / file, self.calibration.files.get(file), self._remedy)

    def graphs(self, cpu: bool = False) -> dict[str, bytes]:
        return {name: self.graph(name, cpu) for name in GRAPHS}

    @property
    def fp32_tensors(self) -> dict[str, list[str]]:
        """By graph, the tensors that would overflow FP16."""
        stored = self.calibration.fp32_tensors if self.calibration else {}
        return {name: stored.get(name, []) for name in GRAPHS}

    @property
    def probe_errors(self) -> dict[str, float]:
        return self.calibration.probe_errors if self.precision == "int8" and self.calibration else {}

    @property
    def key(self) -> str:
        """Changes whenever what is computed does."""
        files = self.calibration.files if self.precision == "int8" and self.calibration else {}
        return digest(json.dumps([self.bundle.manifest.graphs, files, list(self.fp32_tensors.values())]).encode())
