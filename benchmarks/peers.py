"""The same model in PyTorch, written as a skilled user would write it, with none of our kernels.

Each goes from a decoded image on the host to detections on the host. On a GPU they run in FP16 and
channels-last memory, with batch norms folded, cuDNN's autotuner on and NMS's overlaps on the device.
On a CPU the compiler freezes the weights, which lets it pack them for oneDNN.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import torchvision
from torch import Tensor

from ..data.results import Detections
from ..engine.backends.interface import Step
from ..engine.backends.torch import TorchBackend
from ..engine.bundle import Bundle
from ..engine.postprocess import to_detections
from ..engine.sampling import Job, denoise
from ..engine.settings import Settings
from ..geometry.overlap import may_overlap, paired_iou
from ..models import pooling
from ..models.base import Features, Model
from ..models.checkpoint import Checkpoint
from ..models.inference import prepare
from ..models.spec import BASELINE, REDIFFDET, PoolSpec

_COMPILATIONS = 32  # of one function: the peers live side by side, and share its code


def torchvision_pooling(planes: Sequence[Tensor], boxes: Tensor, spec: PoolSpec, static: bool) -> Tensor:
    """Upright boxes (batch, n, 5) on NCHW maps, level by level, to (batch * n, c, bins, bins).

    CUDA graphs need `static` shapes: every level then takes every box, and those of other levels lie
    off the map, which is cheap.
    """
    flat, images = pooling.flatten_boxes(boxes)
    levels, corners = pooling.box_levels(flat, spec), torchvision.ops.box_convert(flat[:, :4], "cxcywh", "xyxy")
    pooled = planes[0].new_zeros(len(flat), planes[0].shape[1], spec.bins, spec.bins)
    for level, (plane, stride) in enumerate(zip(planes, spec.strides, strict=False)):
        chosen = slice(None) if static else (levels == level).nonzero()[:, 0]
        rois = torch.cat([images[:, None], torch.where(levels[:, None] == level, corners, -1e4)], 1)[chosen]
        pooled[chosen] += torch.ops.torchvision.roi_align(
            plane, rois.to(plane.dtype), 1 / stride, spec.bins, spec.bins, spec.samples, True
        )
    return pooled


def _gathered(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    """A gather and a sum, which the compiler fuses into one kernel."""
    flat, images = pooling.flatten_boxes(boxes)
    rows, weights = pooling.taps(maps, flat, images, spec, (spec.samples, spec.samples))
    pooled = (pooling.table(maps)[rows] * weights[..., None]).sum(1).unflatten(0, (len(flat), -1))
    return pooling.align_orientation(pooled, flat, spec)


@dataclass
class _Pooled:
    boxes: Tensor
    rois: Tensor


def _rotated_nms(boxes: Tensor, labels: Tensor, threshold: float) -> list[bool]:
    """For boxes given best first: overlaps on the device, and the greedy sweep on the host."""
    better, worse = (may_overlap(boxes, boxes) & (labels[:, None] == labels)).triu(1).nonzero(as_tuple=True)
    pairs = torch.stack([better, worse], 1)[paired_iou(boxes[better], boxes[worse]) > threshold]
    alive = [True] * len(boxes)
    for winner, loser in pairs.tolist():
        alive[loser] &= not alive[winner]
    return alive


class Runner(TorchBackend):
    """`style` is "eager", "torchvision" or "gather"; the last two are compiled."""

    def __init__(self, model: Model, style: str, settings: Settings, bf16: bool = False) -> None:
        super().__init__(model)
        self._bf16, self._on_cpu = bf16, self._target.type == "cpu"
        self._style, self._settings = style, settings
        self._noise, self._coefficients = self.put(settings.noise[:, None]), self.put(settings.coefficients)
        self._staged = torch.empty(0)
        model.pooling = self._pool  # type: ignore[assignment,method-assign]
        self._encode: Callable[..., Any] = self._planes
        self._step: Callable[..., Any] = model.step
        if style != "eager":
            mode = None if self._on_cpu else "reduce-overhead"
            self._encode, self._step = (
                torch.compile(f, mode=mode, dynamic=False, fullgraph=True) for f in (self._planes, model.step)
            )

    def _uses_torchvision(self, index: int) -> bool:
        spec = self._model.spec
        rotated = spec.family == REDIFFDET or (spec.family == BASELINE and index == spec.stages - 1)
        return not rotated and (self._style != "gather" or not self._model.pool_spec(index).samples)

    def _planes(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        """torchvision wants NCHW, and boxes of the maps' type, which FP16 cannot place."""
        features = self._model.encode(image, size)
        if any(map(self._uses_torchvision, range(self._model.spec.stages))):
            features |= {
                f"{name} planes": features[name].permute(0, 3, 1, 2).float().contiguous() for name in self._model.levels
            }
        return features

    def _pool(self, index: int, features: Features, boxes: Tensor) -> _Pooled:
        spec = self._model.pool_spec(index)
        names = self._model.levels[: len(spec.strides)]
        maps = [features[name] for name in names]
        if self._uses_torchvision(index):
            planes = [features[f"{name} planes"] for name in names]
            pooled = torchvision_pooling(planes, boxes, spec, self._style != "eager").flatten(2).transpose(1, 2)
        else:
            pooled = (pooling.roi_align if self._style == "eager" else _gathered)(maps, boxes, spec)
        return _Pooled(boxes, pooled.to(maps[0].dtype).reshape(*boxes.shape[:2], spec.bins**2, -1))

    def backbone(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        return self._encode(image, size)

    def head(
        self, features: Mapping[str, Tensor], state: Tensor, noise: Tensor, coefficients: Tensor, final: bool
    ) -> Step:
        # A graph for the final step would take a CPU minutes to compile, and save it microseconds.
        return Step(*self._step(features, state, noise, coefficients, final and not self._on_cpu))

    def _suppress(self, steps: Sequence[Step]) -> np.ndarray:
        settings, classes = self._settings, len(self._settings.manifest.classes)
        boxes, scores = (torch.cat(part, 1)[0] for part in list(zip(*steps[-settings.pooled_steps :], strict=True))[:2])
        groups = scores.reshape(settings.groups, -1)
        best, pairs = groups.topk(len(boxes) // settings.groups)
        pairs = pairs + groups.shape[1] * torch.arange(settings.groups, device=pairs.device)[:, None]
        best, order = best.flatten().sort(descending=True)
        pairs = pairs.flatten()[order]
        rows = torch.cat([boxes[pairs // classes], best[:, None], pairs[:, None] % classes], 1)[best >= settings.score]
        if not settings.manifest.upright:
            return rows.cpu().numpy()[np.array(_rotated_nms(rows[:, :5], rows[:, 6], settings.manifest.nms), bool)]
        corners = torchvision.ops.box_convert(rows[:, :4], "cxcywh", "xyxy")
        return (
            rows[torchvision.ops.batched_nms(corners, rows[:, 5], rows[:, 6].long(), settings.manifest.nms)]
            .cpu()
            .numpy()
        )

    def __call__(self, image: np.ndarray) -> Detections:
        job = Job([image], self._settings)
        if self._staged.shape[:3] != job.shape[:3]:
            self._staged = torch.empty(*job.shape[:3], 3, dtype=torch.uint8, pin_memory=not self._on_cpu)
        with (
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
            torch._inductor.config.patch(freezing=self._on_cpu),
            torch._dynamo.config.patch(recompile_limit=_COMPILATIONS),
        ):
            torch.compiler.cudagraph_mark_step_begin()
            size = self.put(job.sizes)
            job.pixels(self._staged.numpy())
            pixels = self._staged.to(self._target, non_blocking=True)
            with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
                features = {**self.backbone(pixels, size), "size": size}
                steps = list(denoise(self.head, features, self._noise, self._coefficients))
            rows = self._suppress(steps)
        return to_detections(rows, image.shape, self._settings)


def torch_peer(bundle: Bundle, settings: Settings, device: str, precision: str, style: str) -> Runner:
    return Runner(prepare(Checkpoint.read(bundle.path).model, device, precision), style, settings, precision == "bf16")
