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
    """Return the name of a graph's INT8 file, with Q/DQ nodes placed for a CPU or for TensorRT."""
    return f"{graph}.int8{'-cpu' if cpu else ''}.onnx"


@dataclass(frozen=True)
class Calibration:
    """The record in `calibration.json`: what calibration measured and decided, and the hashes of its graphs."""

    graphs: str  # the hash of the graphs that it was made from
    method: str  # how the ranges were chosen
    images: int  # the number of images or tiles that gave the ranges
    held_out: int  # the number of others, on which the loss was measured
    loss: float  # the percentage of detections that INT8 changes beyond chance; see `checks.detections`
    kept: list[str]  # the blocks that stay in floating point
    int8_share: float  # the fraction of the multiply-accumulates that run in INT8
    fp32_tensors: dict[str, list[str]]  # for each graph, the tensors that could overflow FP16
    probe_errors: dict[str, float]  # each output's error on the probe, in the simulated INT8 engines
    files: dict[str, str] = field(default_factory=dict)  # name to SHA-256

    @staticmethod
    def folder_for(bundle: Bundle) -> Path:
        """Return the folder for a new calibration. Call it before the work: it raises if writing would fail."""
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
class BundleAtPrecision:
    """A bundle at one precision: the graphs and the calibration that this precision uses."""

    bundle: Bundle
    precision: str

    @property
    def _remedy(self) -> str:
        return f"run: {self.bundle.command('calibrate')} --images DIR"

    @property
    def folder(self) -> Path | None:
        """The folder of the bundle's calibration, or None if it has none."""
        for folder in self.bundle.derived(FOLDER):
            if (folder / RECORD).is_file():
                return folder
        return None

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        """The calibration that applies. FP32 uses none, FP16 uses one if there is one, and INT8 needs one."""
        if self.precision == "fp32":
            return None
        folder = self.folder
        if folder is None:
            if self.precision == "int8":
                raise DiffdetError(f"int8 needs a calibration, and {self.bundle.path} has none; {self._remedy}")
            return None
        try:
            fields = json.loads((folder / RECORD).read_bytes())
            version = fields.pop("format")
            if version != FORMAT:
                raise DiffdetError(f"{folder} has calibration format {version}; upgrade diffdet to read it")
            fields["fp32_tensors"] = fields.pop(_FP32_KEY)
            calibration = Calibration(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DiffdetError(f"{folder / RECORD} is damaged ({first_line(error)}); {self._remedy}") from error
        if calibration.graphs != self.bundle.manifest.graphs_hash:
            raise DiffdetError(f"{folder} was made for other graphs; {self._remedy}")
        if self.precision == "int8" and not calibration.int8_share:
            raise DiffdetError(f"calibration found no block that is safe in INT8; {self._remedy} --tolerance PERCENT")
        return calibration

    def graph(self, name: str, cpu: bool = False) -> bytes:
        """Return a serialised graph in FP32. For INT8 it has Q/DQ nodes, placed for TensorRT or for the `cpu`."""
        if self.precision != "int8" or not (self.calibration and self.folder):
            return self.bundle.read(GRAPHS[name])
        file = int8_file(name, cpu)
        return read_checked(self.folder / file, self.calibration.files.get(file), self._remedy)

    def graphs(self, cpu: bool = False) -> dict[str, bytes]:
        """Return the backbone and the head by name, each as `graph` gives it."""
        return {name: self.graph(name, cpu) for name in GRAPHS}

    @property
    def fp32_tensors(self) -> dict[str, list[str]]:
        """For each graph, the tensors that stay in FP32 because they could overflow FP16."""
        stored = self.calibration.fp32_tensors if self.calibration else {}
        return {name: stored.get(name, []) for name in GRAPHS}

    @property
    def probe_errors(self) -> dict[str, float]:
        """The errors on the probe that calibration expects of INT8, by output; empty for other precisions."""
        return self.calibration.probe_errors if self.precision == "int8" and self.calibration else {}

    @property
    def key(self) -> str:
        """A hash for caching what is built from this variant. It changes whenever the computation does."""
        files = self.calibration.files if self.precision == "int8" and self.calibration else {}
        return digest(json.dumps([self.bundle.manifest.graphs_hash, files, list(self.fp32_tensors.values())]).encode())
