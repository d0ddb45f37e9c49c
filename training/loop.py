"""The training loop, with periodic checkpoints and exact resumption."""

import hashlib
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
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
from .batches import Batch, Batches
from .losses import has_bf16
from .optimizer import Optimizer
from .presets import Recipe
from .start import freeze, initial_model

log = logging.getLogger(__name__)
CHECKPOINT_FILE = "checkpoint.safetensors"
_REPORT_EVERY = 100


def objective(model: Model, batch: Batch, recipe: Recipe) -> torch.Tensor:
    """The class, L1 and overlap losses (3,)."""
    if isinstance(model, ReDiffDet):
        return rediffdet.objective(model, batch, recipe)
    assert isinstance(model, DiffusionDet)
    return diffusiondet.objective(model, batch, recipe)


def _fingerprint(samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr((sample.image.name, sample.names, sample.difficult.tolist())).encode())
    return digest.hexdigest()


def started_with(out: Path) -> tuple[ModelSpec, Recipe]:
    """A run's own network and recipe, which it keeps though its preset may change."""
    saved = Checkpoint.read(out / CHECKPOINT_FILE)
    stored = {name: saved.progress[name] for name in saved.progress.keys() & asdict(Recipe()).keys()}
    stored |= {name: tuple(x) for name, x in stored.items() if isinstance(x, list)}
    return saved.model.spec, Recipe(**stored)


def _resume(path: Path, spec: ModelSpec, settings: dict[str, object]) -> Checkpoint:
    saved = Checkpoint.read(path)
    before, now = {**asdict(saved.model.spec), **asdict(Recipe()), **saved.progress}, {**asdict(spec), **settings}
    if changed := [key for key in now if json.dumps(before.get(key)) != json.dumps(now[key])]:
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
) -> Path:
    """Train into the folder `out` and return the path of the finished weights."""
    if spec.family == BASELINE:
        raise DiffdetError("the ReDiffDet baseline can be exported but not trained; use --preset paper")
    rank, processes = distributed.place()
    if recipe.batch % processes:
        raise DiffdetError(f"{processes} processes cannot share a batch of {recipe.batch}; make --batch a multiple")
    batches = Batches(samples, spec, recipe, slice(rank, None, processes))
    length, latest = recipe.length(batches.epoch), out / CHECKPOINT_FILE
    settings = {**asdict(recipe), "init": init is not None, "data": _fingerprint(samples)}
    if resume:
        start = _resume(latest, spec, settings)
    elif latest.exists() or (out / WEIGHTS_FILE).exists():
        raise DiffdetError(f"{out} already holds a model; pass --resume or use a new --out")
    else:
        torch.manual_seed(recipe.seed)
        start = Checkpoint(initial_model(spec, init), {"iteration": 0})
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
        write_bytes(out / WEIGHTS_FILE, Checkpoint(model, {**settings, "iteration": length}).to_bytes())
    return out / WEIGHTS_FILE
