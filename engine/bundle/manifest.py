"""A bundle's manifest: its fields, their checks, and the migration from earlier formats."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...data.files import read_bytes, write_json
from ...errors import DiffdetError, first_line
from ...geometry.diffusion import TIMESTEPS
from ...geometry.resize import Resize
from .. import BACKENDS, ENSEMBLES, PRECISIONS

FORMAT = 3
MANIFEST, PROBE, WEIGHTS = "manifest.json", "probe.npz", "model.safetensors"
GRAPHS = {"backbone": "backbone.onnx", "head": "head.onnx"}
MAX_STEPS, MAX_BOXES, MAX_SIDE = 100, 10_000, 8192


def digest(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Manifest:
    """All that the runner needs to know about a model, beside its graphs. docs/bundle.md describes each field."""

    family: str
    classes: tuple[str, ...]
    resize: Resize
    state_shape: tuple[int, ...]  # the shape of one box's diffusion state
    timesteps: int  # the length of the cosine schedule; 0 for a model that makes one pass
    steps: int  # the default number of DDIM steps
    boxes: int  # the default number of boxes
    nms: float  # the default IoU threshold
    joint_top: bool  # NMS takes the best pairs of all steps together, not of each step
    clip: str  # what is clipped to the image: "none", the "corners" of upright boxes, or the "fields" cx, cy, w and h
    files: dict[str, str]  # name to SHA-256
    ensemble: str = "all"  # whether NMS gets "all" steps or the "last", by default
    precisions: dict[str, str] = field(default_factory=dict)  # the default on each back end that has one saved
    score: float = 0.3  # the default score threshold
    cross_class_nms: float | None = None  # above this IoU a detection also suppresses a weaker one of another class
    fixed_boxes: bool = False  # a user chose `boxes`, so it does not follow the image
    upright: bool = False  # the model predicts no angles
    learnt_boxes: bool = False  # the starting boxes are weights, so `boxes` is the only count, and noise is not read

    @property
    def boxes_follow_image(self) -> bool:
        """Whether a large image gets more boxes by default, and a crowded one is split."""
        return not (self.fixed_boxes or self.learnt_boxes)

    @property
    def has_graphs(self) -> bool:
        """Whether the model was exported to ONNX. If not, only the torch back end runs it."""
        return all(name in self.files for name in GRAPHS.values())

    @property
    def graphs_hash(self) -> str:
        """One hash of both graphs, which keys all that is derived from them. Without graphs, the weights' hash."""
        if not self.has_graphs:
            return self.files.get(WEIGHTS, "")
        return digest("".join(self.files[name] for name in GRAPHS.values()).encode())

    def check_boxes(self, boxes: int) -> None:
        """Refuse a count of boxes that the model cannot run."""
        if self.learnt_boxes and boxes != self.boxes:
            raise DiffdetError(
                f"this model is a {self.family}, whose {self.boxes} boxes are learnt weights and not noise, "
                f"so it cannot run {boxes}; leave out the number of boxes"
            )

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read and check the manifest in a bundle's folder, in this format or an earlier one."""
        try:
            fields = _migrated(json.loads(read_bytes(folder / MANIFEST)), folder)
            for name in ("classes", "state_shape"):
                if not isinstance(fields[name], list):
                    raise ValueError(f"'{name}' must be a list")
                fields[name] = tuple(fields[name])
            if fields["clip"] == "corners":  # in formats 1 and 2, this is the only sign of an upright model
                fields["upright"] = True
            fields["resize"] = Resize(**fields["resize"])
            manifest = cls(**fields)
            _check(manifest)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise DiffdetError(f"{folder / MANIFEST} is damaged ({cause}); correct it, or export again") from error
        return manifest


def _migrated(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a stored manifest's fields as the current format has them. Fields that it lacks get their defaults."""
    version = fields.pop("format")
    if version == 1:  # only `report --save-default` saved a precision, and it chose the boxes with it
        return {"fixed_boxes": bool(fields.get("precisions")), **fields}
    if version not in (2, FORMAT):
        raise DiffdetError(f"{folder} has bundle format {version!r}; upgrade diffdet to read it")
    return fields


def _is_whole(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _in_0_to_1(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def _are_flags(*values: object) -> bool:
    return all(isinstance(value, bool) for value in values)


def _check(manifest: Manifest) -> None:
    """Raise ValueError for the first bad field. People edit manifests to rename classes or change defaults."""
    rule, classes, cross_class = manifest.resize, manifest.classes, manifest.cross_class_nms
    sides_fit = _is_whole(rule.long_side, 1, MAX_SIDE) and _is_whole(rule.short_side, 1, MAX_SIDE)
    tile_fits = _is_whole(rule.tile, 0, 0) or _is_whole(rule.tile, 64, MAX_SIDE)
    precisions_exist = all(key in BACKENDS and value in PRECISIONS for key, value in manifest.precisions.items())
    rules = [
        ("family", isinstance(manifest.family, str), "a name"),
        ("classes", all(isinstance(name, str) and name for name in classes), "a list of names"),
        ("resize", sides_fit and tile_fits, f"of whole sides up to {MAX_SIDE}, with a tile of 0 or at least 64"),
        ("resize", _are_flags(rule.enlarge, rule.antialias, rule.square), "true or false in its three switches"),
        ("timesteps", _is_whole(manifest.timesteps, 0, TIMESTEPS), f"a whole number up to {TIMESTEPS}"),
        ("steps", _is_whole(manifest.steps, 1, MAX_STEPS), f"a whole number from 1 to {MAX_STEPS}"),
        ("boxes", _is_whole(manifest.boxes, 1, MAX_BOXES), f"a whole number from 1 to {MAX_BOXES}"),
        ("nms", _in_0_to_1(manifest.nms), "from 0 to 1"),
        ("score", _in_0_to_1(manifest.score), "from 0 to 1"),
        ("cross_class_nms", cross_class is None or _in_0_to_1(cross_class), "null, or 0 to 1"),
        ("joint_top", _are_flags(manifest.joint_top), "true or false"),
        ("fixed_boxes", _are_flags(manifest.fixed_boxes), "true or false"),
        ("upright", _are_flags(manifest.upright), "true or false"),
        ("learnt_boxes", _are_flags(manifest.learnt_boxes), "true or false"),
        ("clip", manifest.clip in ("none", "corners", "fields"), "none, corners or fields"),
        ("ensemble", manifest.ensemble in ENSEMBLES, " or ".join(ENSEMBLES)),
        ("precisions", precisions_exist, "a precision for each back end"),
        ("files", all(isinstance(value, str) for value in manifest.files.values()), "a hash for each file"),
    ]
    for name, holds, wanted in rules:
        if not holds:
            raise ValueError(f"'{name}' must be {wanted}")
