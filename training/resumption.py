"""What a run stores about its start, and the check that a resumed run still agrees with it."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

from ..data.labels import Sample
from ..errors import DiffdetError
from ..models.base import Model
from ..models.checkpoint import Checkpoint
from ..models.spec import ModelSpec
from .appearance import ThermalSample
from .batches import UntaughtSample
from .presets import Recipe

_FORMAT_1_RECIPE = {"rollout_steps": 3, "repeat_crowded": 0.0, "zoom": 1.0, "holdout": 0.0}
"""The settings that checkpoints of format 1 lack, with the values that their runs had."""
_LENGTH = ("epochs", "iterations")
_HASHED = {
    "data": "images or class names",
    "labels": "labelled boxes",
    "thermal": "--thermal datasets",
    "untaught": "--untaught datasets",
    "teacher": "--teacher",
}
"""The inputs that are stored as a hash, and what a refusal calls them."""


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(repr, parts)).encode()).hexdigest()


def describe_inputs(samples: Sequence[Sample], init: Model | None, teacher: Model | None) -> dict[str, object]:
    """What a resumed run must share with its start. Boxes are rounded, so that another machine's last bits pass."""
    return {
        "init": init is not None,
        "images": len(samples),
        "data": _digest((s.image.name, s.names, s.difficult.tolist()) for s in samples),
        "labels": _digest(((s.boxes * 1000).round().astype(int).tolist(), s.upright.tolist()) for s in samples),
        "thermal": _digest(isinstance(s, ThermalSample) for s in samples),
        "untaught": _digest(isinstance(s, UntaughtSample) for s in samples),
        "teacher": hashlib.sha256(Checkpoint(teacher).to_bytes()).hexdigest() if teacher else None,
    }


def stored_recipe(saved: Checkpoint, path: Path) -> Recipe:
    """The recipe of the run that wrote `saved`, which it keeps even if its preset has changed since."""
    stored = {**_FORMAT_1_RECIPE, **saved.progress}
    if "rate" in stored:  # format 1's name
        stored["learning_rate"] = stored["rate"]
    values = {}
    for field in fields(Recipe):
        if field.name not in stored:
            raise DiffdetError(
                f"{path} does not hold its run's {field.name}; start from it with --init and a new --out"
            )
        value = stored[field.name]
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return Recipe(**values)  # type: ignore[arg-type]


def _difference(name: str, then: object, now: object) -> str:
    if name in _HASHED:
        return f"other {_HASHED[name]}"
    return f"{name.replace('_', ' ')} {then}, and now {now}"


def check_same_run(saved: Checkpoint, path: Path, spec: ModelSpec, recipe: Recipe, inputs: dict[str, object]) -> None:
    """Refuse to resume `saved` with another network, recipe or dataset. Only the run's length may differ."""
    pairs = [(name, saved.progress.get(name, value), value) for name, value in inputs.items()]
    for before, after in (saved.model.spec, spec), (stored_recipe(saved, path), recipe):
        pairs += [(field.name, getattr(before, field.name), getattr(after, field.name)) for field in fields(after)]
    differences = [_difference(name, then, now) for name, then, now in pairs if then != now and name not in _LENGTH]
    if differences:
        raise DiffdetError(f"{path} was trained with {'; '.join(differences)}; repeat its command, or use a new --out")
