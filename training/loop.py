"""The training loop."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..data.labels import Sample
from ..errors import DiffdetError, plural
from ..models.backbones import WITHOUT_WEIGHTS
from ..models.base import Model
from ..models.checkpoint import CHECKPOINT_FILE, WEIGHTS_FILE, Checkpoint
from ..models.diffusiondet import DiffusionDet
from ..models.rediffdet import ReDiffDet
from ..models.spec import ModelSpec
from . import diffusiondet, distributed, rediffdet, resumption, run_folder
from .batches import Batch, Batches
from .evaluation import Evaluation
from .losses import has_bf16
from .optimizer import Optimizer
from .orientation import orient_labels
from .presets import Recipe, check_trainable
from .start import freeze, initial_model
from .teacher import Teacher

log = logging.getLogger(__name__)
_REPORT_EVERY = 100  # iterations
_VALIDATIONS, _FEWEST_BETWEEN = 10, 500  # by default a run validates ten times, but at most every 500 iterations


class Objective(nn.Module):
    """A model's losses on a batch: class, L1 and overlap (3,), followed by the teacher's if there is one."""

    def __init__(self, model: Model, recipe: Recipe, teacher: Teacher | None = None) -> None:
        super().__init__()
        self.model, self.recipe, self.teacher = model, recipe, teacher

    def forward(self, batch: Batch) -> Tensor:
        if isinstance(self.model, ReDiffDet):
            return rediffdet.objective(self.model, batch, self.recipe, self.teacher)
        assert isinstance(self.model, DiffusionDet)
        return diffusiondet.objective(self.model, batch, self.recipe)


def _use_one_thread(_worker: int) -> None:
    cv2.setNumThreads(0)


def _check_length(saved: Checkpoint, path: Path, length: int, epoch: int) -> None:
    before = resumption.stored_recipe(saved, path).length(epoch)
    if length < before:
        raise DiffdetError(
            f"{path} is of a run of {before} iterations, and now {length} are asked for; a run can only be lengthened"
        )
    if length > before:
        log.info(
            "lengthening the run from %d to %d iterations; the learning rate follows the new length", before, length
        )


def _prepare(model: Model, recipe: Recipe, device: torch.device, from_scratch: bool) -> None:
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    if from_scratch:
        log.info("%s has no ImageNet weights here, so all of it is trained, from scratch", model.spec.backbone)
    elif recipe.freeze:
        freeze(model)


def _step(objective: nn.Module, optimizer: Optimizer, batch: Batch, learning_rate: float) -> Tensor:
    """Update the weights once, and return the losses."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    losses = objective(batch)
    optimizer.zero_grad()
    losses.sum().backward()
    if not nn.utils.clip_grad_norm_(objective.parameters(), 1.0).isfinite():
        raise DiffdetError("training diverged; start again with a lower --learning-rate")
    optimizer.step()
    return losses.detach()


def train(
    samples: Sequence[Sample],
    spec: ModelSpec,
    recipe: Recipe,
    out: Path,
    *,
    device: torch.device,
    init: Model | None = None,
    teacher: Model | None = None,
    resumed: Checkpoint | None = None,
    evaluation: Evaluation | None = None,
    val_every: int | None = None,
    workers: int = 0,
    save_seconds: float = 300,
) -> Path:
    """Train into the folder `out`, and return the path of the last weights.

    Args:
        init: the model to start from; by default a new head on an ImageNet backbone.
        teacher: a model to distil.
        resumed: the checkpoint in `out`, to go on with its run.
        evaluation: the images for validation and for the score threshold.
        val_every: iterations between validations. The last iteration is always validated.
        workers: processes that make batches.
        save_seconds: the time between checkpoints.
    """
    check_trainable(spec)
    rank, processes = distributed.rank(), distributed.world_size()
    if recipe.batch % processes:
        raise DiffdetError(f"{processes} processes cannot share a batch of {recipe.batch}; make --batch a multiple")
    inputs = resumption.describe_inputs(samples, init, teacher)
    if resumed:
        resumption.check_same_run(resumed, out / CHECKPOINT_FILE, spec, recipe, inputs)
    else:
        run_folder.check_new(out)
    distillation = Teacher(teacher, spec, device) if teacher else None

    batches = Batches(samples if spec.upright else orient_labels(samples), spec, recipe, slice(rank, None, processes))
    length = recipe.length(batches.epoch)
    if resumed:
        _check_length(resumed, out / CHECKPOINT_FILE, length, batches.epoch)
    val_every = val_every or max(_FEWEST_BETWEEN, _REPORT_EVERY * math.ceil(length / _VALIDATIONS / _REPORT_EVERY))
    torch.manual_seed(recipe.seed)
    start = resumed or Checkpoint(initial_model(spec, init, batches), {"iteration": 0})
    _prepare(start.model, recipe, device, from_scratch=init is None and spec.backbone in WITHOUT_WEIGHTS)
    objective = distributed.data_parallel(Objective(start.model, recipe, distillation))
    optimizer = Optimizer(start.model, recipe)
    optimizer.restore(start.trainer)

    first = start.progress["iteration"]
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(first, length),
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_use_one_thread,
    )
    precision = "BF16" if has_bf16(device) else "FP32"
    log.info(
        "training on %s in %s: %s, iterations %d to %d",
        device,
        precision,
        plural(len(samples), "image or tile", "images or tiles"),
        first,
        length,
    )
    recorder = run_folder.Recorder(out, start, optimizer, {**asdict(recipe), **inputs}, length, evaluation)
    if rank == 0:
        recorder.begin()

    recent: list[Tensor] = []
    for iteration, batch in enumerate(tqdm(loader, initial=first, total=length, disable=rank > 0 or None), first):
        if isinstance(batch, DiffdetError):
            raise batch
        torch.manual_seed(np.random.default_rng([recipe.seed, 2 + rank, iteration]).integers(2**32))
        learning_rate = recipe.learning_rate_at(iteration, length)
        recent.append(_step(objective, optimizer, batch.to(device), learning_rate))

        done = iteration + 1
        validating = done % val_every == 0 or done == length
        if validating or done % _REPORT_EVERY == 0:
            losses = distributed.mean_over_processes(torch.stack(recent).mean(0))
            recent.clear()
            if rank == 0:
                recorder.report(done, learning_rate, losses.tolist())
        if rank == 0 and validating:
            recorder.validate(done)
        if rank == 0 and time.monotonic() - recorder.saved_at >= save_seconds:
            recorder.save(done)
    if rank == 0:
        recorder.finish()
    return out / WEIGHTS_FILE
