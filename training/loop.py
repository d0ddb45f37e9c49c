"""The training loop, with periodic checkpoints and exact resumption."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..data.files import write_bytes
from ..data.labels import Sample
from ..errors import DiffdetError
from ..models.backbones import WITHOUT_WEIGHTS
from ..models.base import Model
from ..models.checkpoint import WEIGHTS_FILE, Checkpoint
from ..models.diffusiondet import DiffusionDet
from ..models.rediffdet import ReDiffDet
from ..models.spec import BASELINE, ModelSpec
from . import diffusiondet, distributed, rediffdet
from .appearance import ThermalSample
from .batches import Batch, Batches
from .losses import has_bf16
from .optimizer import Optimizer
from .orientation import orient_labels
from .presets import Recipe
from .start import freeze, initial_model

log = logging.getLogger(__name__)
CHECKPOINT_FILE = "checkpoint.safetensors"
_REPORT_EVERY = 100
_FIRST_RELEASE = {"rollout_steps": 3, "repeat_crowded": 0.0, "zoom": 1.0, "holdout": 0.0}
"""How the first release trained. Its checkpoints lack these settings, and a fingerprint of their boxes."""


def objective(model: Model, batch: Batch, recipe: Recipe) -> torch.Tensor:
    """The class, L1 and overlap losses (3,)."""
    if isinstance(model, ReDiffDet):
        return rediffdet.objective(model, batch, recipe)
    assert isinstance(model, DiffusionDet)
    return diffusiondet.objective(model, batch, recipe)


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(repr, parts)).encode()).hexdigest()


def _fingerprints(samples: Sequence[Sample]) -> dict[str, str]:
    """What a resumed run must share with its start. Boxes are rounded, so that another machine's last bits pass."""
    return {
        "data": _digest((s.image.name, s.names, s.difficult.tolist()) for s in samples),
        "labels": _digest(((s.boxes * 1000).round().astype(int).tolist(), s.upright.tolist()) for s in samples),
        "thermal": _digest(isinstance(s, ThermalSample) for s in samples),
    }


def _stored_recipe(saved: Checkpoint, path: Path) -> Recipe:
    stored = {**_FIRST_RELEASE, **saved.progress}
    if absent := [field.name for field in fields(Recipe) if field.name not in stored]:
        raise DiffdetError(f"{path} does not hold its run's {absent[0]}; start from it with --init and a new --out")
    values = {field.name: stored[field.name] for field in fields(Recipe)}
    return Recipe(**{name: tuple(x) if isinstance(x, list) else x for name, x in values.items()})  # type: ignore[arg-type]


def started_with(out: Path) -> tuple[ModelSpec, Recipe]:
    """A run's own network and recipe, which it keeps though its preset may change."""
    saved = Checkpoint.read(out / CHECKPOINT_FILE)
    return saved.model.spec, _stored_recipe(saved, out / CHECKPOINT_FILE)


def _resume(path: Path, spec: ModelSpec, recipe: Recipe, inputs: dict[str, object]) -> Checkpoint:
    saved = Checkpoint.read(path)
    changed = [name for name, value in inputs.items() if saved.progress.get(name, value) != value]
    for before, now in (saved.model.spec, spec), (_stored_recipe(saved, path), recipe):
        changed += [field.name for field in fields(now) if getattr(before, field.name) != getattr(now, field.name)]
    if changed:
        raise DiffdetError(f"{path} was trained with other {', '.join(changed)}; repeat its command or use a new --out")
    return saved


def _one_thread(_worker: int) -> None:
    cv2.setNumThreads(0)


def train(
    samples: Sequence[Sample],
    spec: ModelSpec,
    recipe: Recipe,
    out: Path,
    *,
    device: torch.device,
    init: Model | None = None,
    resume: bool = False,
    workers: int = 0,
    save_seconds: float = 300,
    choose_score: Callable[[Model], float] | None = None,
) -> Path:
    """Train into the folder `out` and return the path of the finished weights.

    `choose_score` gives the finished model its default score threshold.
    """
    if spec.family == BASELINE:
        raise DiffdetError("the ReDiffDet baseline can be exported but not trained; use --preset paper")
    rank, processes = distributed.place()
    if recipe.batch % processes:
        raise DiffdetError(f"{processes} processes cannot share a batch of {recipe.batch}; make --batch a multiple")
    latest, inputs = out / CHECKPOINT_FILE, {"init": init is not None, **_fingerprints(samples)}
    if not resume and (latest.exists() or (out / WEIGHTS_FILE).exists()):
        raise DiffdetError(f"{out} already holds a model; pass --resume or use a new --out")
    start = _resume(latest, spec, recipe, inputs) if resume else None
    samples = samples if spec.upright else orient_labels(samples)
    batches = Batches(samples, spec, recipe, slice(rank, None, processes))
    length, settings = recipe.length(batches.epoch), {**asdict(recipe), **inputs}
    if start is None:
        torch.manual_seed(recipe.seed)
        start = Checkpoint(initial_model(spec, init, batches), {"iteration": 0})
    model = start.model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    distributed.share_weights(model)
    if init is None and spec.backbone in WITHOUT_WEIGHTS:
        log.info("%s has no ImageNet weights here, so all of it is trained, from scratch", spec.backbone)
    elif recipe.freeze:
        freeze(model)
    optimizer = Optimizer(model, recipe)
    optimizer.restore(start.trainer)

    def save(iteration: int) -> float:
        if rank == 0:
            write_bytes(latest, Checkpoint(model, {**settings, "iteration": iteration}, optimizer.moments()).to_bytes())
        return time.monotonic()

    remaining = range(start.progress["iteration"], length)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=remaining,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_one_thread,
    )
    where = f"{device} in {'BF16' if has_bf16(device) else 'FP32'}"
    log.info("training on %s: %d images, iterations %d to %d", where, len(samples), remaining.start, length)
    saved_at = save(remaining.start)  # an unwritable folder shows now, not minutes in
    recent: list[torch.Tensor] = []
    bar = tqdm(loader, initial=remaining.start, total=length, disable=rank > 0 or None)
    for iteration, batch in enumerate(bar, remaining.start):
        if isinstance(batch, DiffdetError):
            raise batch
        torch.manual_seed(np.random.default_rng([recipe.seed, 2 + rank, iteration]).integers(2**32))
        for group in optimizer.param_groups:
            group["lr"] = recipe.rate_at(iteration, length)
        losses = objective(model, Batch(*(t.to(device, non_blocking=True) for t in batch)), recipe)
        optimizer.zero_grad()
        losses.sum().backward()
        distributed.average([losses.detach(), *(p.grad for p in model.parameters() if p.grad is not None)])
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise DiffdetError(f"training diverged at iteration {iteration}; start again with a lower --rate")
        optimizer.step()

        recent.append(losses.detach())
        if (iteration + 1) % _REPORT_EVERY == 0 or iteration + 1 == length:
            with bar.external_write_mode():
                log.info(
                    "%d/%d: class %.3f, L1 %.3f, overlap %.3f", iteration + 1, length, *torch.stack(recent).mean(0)
                )
            recent.clear()
        if time.monotonic() - saved_at >= save_seconds:
            saved_at = save(iteration + 1)
    save(length)
    if rank == 0:
        if choose_score:
            model.spec = replace(model.spec, score=choose_score(model))
        write_bytes(out / WEIGHTS_FILE, Checkpoint(model, {**settings, "iteration": length}).to_bytes())
    return out / WEIGHTS_FILE
