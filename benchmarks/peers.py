"""The PyTorch peers: the same model, run as a skilled user would run it, with none of diffdet's kernels.

Each goes from a decoded image on the host to detections on the host. On a GPU they run in FP16 and
channels-last memory, with batch norms folded, cuDNN's autotuner on and NMS's overlaps on the device.
On a CPU the compiler freezes the weights, which lets it pack them for oneDNN.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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

_RECOMPILE_LIMIT = 32  # All peers are open at once and share their functions, so each is compiled many times.


def torchvision_pooling(planes: Sequence[Tensor], boxes: Tensor, spec: PoolSpec, static: bool) -> Tensor:
    """Pool upright boxes (batch, n, 5) from NCHW maps, level by level, and return (batch * n, channels, bins, bins).

    CUDA graphs need `static` shapes. Every level then takes every box, and the boxes of other levels are moved off
    the map, where they cost little.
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


def _gather_pooling(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    """Pool with a gather and a weighted sum, which the compiler fuses into one kernel."""
    flat, images = pooling.flatten_boxes(boxes)
    rows, weights = pooling.taps(maps, flat, images, spec, (spec.samples, spec.samples))
    pooled = (pooling.table(maps)[rows] * weights[..., None]).sum(1).unflatten(0, (len(flat), -1))
    return pooling.align_orientation(pooled, flat, spec)


@dataclass
class _Pooled:
    """What `Model.pooling` returns to a stage: the boxes, and their RoIs (batch, n, bins^2, channels)."""

    boxes: Tensor
    rois: Tensor


def _rotated_nms(boxes: Tensor, labels: Tensor, threshold: float) -> list[bool]:
    """Return whether each box survives NMS. The boxes come best first.

    The overlaps are computed on the device, and the greedy sweep runs on the host.
    """
    better, worse = (may_overlap(boxes, boxes) & (labels[:, None] == labels)).triu(1).nonzero(as_tuple=True)
    pairs = torch.stack([better, worse], 1)[paired_iou(boxes[better], boxes[worse]) > threshold]
    alive = [True] * len(boxes)
    for winner, loser in pairs.tolist():
        if alive[winner]:
            alive[loser] = False
    return alive


class TorchPeer(TorchBackend):
    """Detects in an image with PyTorch alone.

    `style` is "eager", "torchvision" or "gather". The last two are compiled, and are named after how they pool.
    """

    def __init__(self, model: Model, style: str, settings: Settings, bf16: bool = False) -> None:
        super().__init__(model)
        self._bf16, self._on_cpu = bf16, self._target.type == "cpu"
        self._style, self._settings = style, settings
        self._noise, self._coefficients = self.put(settings.noise[:, None]), self.put(settings.coefficients)
        self._host_buffer = torch.empty(0)
        model.pooling = self._pool  # type: ignore[assignment,method-assign]
        self._encode = self._encode_for_pooling
        self._step = model.step
        if style != "eager":
            mode = None if self._on_cpu else "reduce-overhead"
            self._encode = torch.compile(self._encode, mode=mode, dynamic=False, fullgraph=True)
            self._step = torch.compile(self._step, mode=mode, dynamic=False, fullgraph=True)

    def _uses_torchvision(self, index: int) -> bool:
        """Return whether stage `index` pools with torchvision, which has no rotated RoIAlign."""
        spec = self._model.spec
        rotated = spec.family == REDIFFDET or (spec.family == BASELINE and index == spec.stages - 1)
        return not rotated and (self._style != "gather" or not self._model.pool_spec(index).samples)

    def _encode_for_pooling(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        """Run the backbone, and add NCHW copies of the maps if torchvision pools from them.

        The copies are FP32, since torchvision needs boxes of the maps' type and FP16 is too coarse for coordinates.
        """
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
            pooled = (pooling.roi_align if self._style == "eager" else _gather_pooling)(maps, boxes, spec)
        return _Pooled(boxes, pooled.to(maps[0].dtype).reshape(*boxes.shape[:2], spec.bins**2, -1))

    def backbone(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        return self._encode(image, size)

    def head(
        self, features: Mapping[str, Tensor], state: Tensor, noise: Tensor, coefficients: Tensor, final: bool
    ) -> Step:
        # On a CPU, a separate graph for the final step would take minutes to compile and save microseconds.
        return Step(*self._step(features, state, noise, coefficients, final and not self._on_cpu))

    def _suppress(self, steps: Sequence[Step]) -> np.ndarray:
        """Select the best (box, class) pairs, run NMS, and return rows of (cx, cy, w, h, angle, score, class)."""
        settings, classes = self._settings, len(self._settings.manifest.classes)
        pooled = steps[-settings.pooled_steps :]
        boxes = torch.cat([step.boxes[0] for step in pooled])
        scores = torch.cat([step.scores[0] for step in pooled])
        groups = scores.reshape(settings.groups, -1)
        best, pairs = groups.topk(len(boxes) // settings.groups)
        pairs = pairs + groups.shape[1] * torch.arange(settings.groups, device=pairs.device)[:, None]
        best, order = best.flatten().sort(descending=True)
        pairs = pairs.flatten()[order]
        rows = torch.cat([boxes[pairs // classes], best[:, None], pairs[:, None] % classes], 1)[best >= settings.score]
        if not settings.manifest.upright:
            alive = _rotated_nms(rows[:, :5], rows[:, 6], settings.manifest.nms)
            return rows.cpu().numpy()[np.array(alive, bool)]
        corners = torchvision.ops.box_convert(rows[:, :4], "cxcywh", "xyxy")
        kept = torchvision.ops.batched_nms(corners, rows[:, 5], rows[:, 6].long(), settings.manifest.nms)
        return rows[kept].cpu().numpy()

    def __call__(self, image: np.ndarray) -> Detections:
        job = Job([image], self._settings)
        if self._host_buffer.shape[:3] != job.shape[:3]:
            self._host_buffer = torch.empty(*job.shape[:3], 3, dtype=torch.uint8, pin_memory=not self._on_cpu)
        with (
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
            torch._inductor.config.patch(freezing=self._on_cpu),
            torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT),
        ):
            torch.compiler.cudagraph_mark_step_begin()
            size = self.put(job.sizes)
            job.pixels(self._host_buffer.numpy())
            pixels = self._host_buffer.to(self._target, non_blocking=True)
            with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
                features = {**self.backbone(pixels, size), "size": size}
                steps = list(denoise(self.head, features, self._noise, self._coefficients))
            rows = self._suppress(steps)
        return to_detections(rows, image.shape, self._settings)


def torch_peer(bundle: Bundle, settings: Settings, device: str, precision: str, style: str) -> TorchPeer:
    """Load a bundle's weights on `device`, and return a peer of this `style`."""
    model = prepare(Checkpoint.read(bundle.path).model, device, precision)
    return TorchPeer(model, style, settings, bf16=precision == "bf16")
