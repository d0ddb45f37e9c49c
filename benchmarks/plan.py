"""Counts a frame's launches and memory traffic on a GPU, from TensorRT-RTX's plan. It needs no GPU.

A launch costs the bytes of its inputs, weights and outputs, whether its kernel is TensorRT's or diffdet's. Caches
are ignored, so this is a model of cost and not a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..engine.backends.interface import Shape
from ..engine.backends.tensorrt.inspection import CAPABILITY, EnginePlan, Launch, inspect, planner
from ..engine.bundle import Bundle, BundleAtPrecision
from ..engine.graphs.editing import array_of
from ..engine.graphs.fusing import fuse_filters
from ..engine.graphs.lowering import at_precision, lower_backbone, lower_head
from ..engine.graphs.plan import KERNEL, STANDARD, Pooling
from ..engine.settings import Settings
from ..plugins.kernels import Nms, Resize

OURS, UNFUSED, PEER = "diffdet", "diffdet, unfused", "standard operators"
_LARGEST_SHOWN = 5


@dataclass(frozen=True)
class Part:
    """An engine, or one of diffdet's kernels. The counts are for one run, and a frame runs it `runs` times."""

    name: str
    launches: int
    bytes: int
    runs: int = 1
    scratch: int = 0  # bytes
    kernels: tuple[Launch, ...] = ()  # only an engine has these

    @classmethod
    def of(cls, name: str, engine: EnginePlan, runs: int = 1) -> "Part":
        moved = sum(launch.bytes for launch in engine.launches)
        return cls(name, len(engine.launches), moved, runs, engine.scratch, tuple(engine.launches))


@dataclass(frozen=True)
class FramePlan:
    """The parts of one frame, in running order."""

    parts: list[Part]

    @property
    def launches(self) -> int:
        return sum(part.runs * part.launches for part in self.parts)

    @property
    def gigabytes(self) -> float:
        return sum(part.runs * part.bytes for part in self.parts) / 1e9

    @property
    def scratch(self) -> int:
        """The frame's scratch memory in bytes. The engines run one after another, so they share it."""
        return max(part.scratch for part in self.parts)

    def to_json(self) -> dict[str, Any]:
        parts = [{**vars(part), "kernels": [launch._asdict() for launch in part.kernels]} for part in self.parts]
        return {"launches": self.launches, "gigabytes": self.gigabytes, "scratch": self.scratch, "parts": parts}

    def table(self, title: str) -> list[str]:
        def row(name: str, launches: int, moved: float, scratch: int) -> str:
            scratch_mb = f"{scratch / 1e6:.1f}" if scratch else ""
            return f"  {name:<30}{launches:>9}{moved / 1e6:>11.1f}{scratch_mb:>12}"

        lines = [f"{title:<32}{'launches':>9}{'MB moved':>11}{'MB scratch':>12}"]
        for part in self.parts:
            name = part.name if part.runs == 1 else f"{part.name}, {part.runs} times"
            lines.append(row(name, part.runs * part.launches, part.runs * part.bytes, part.scratch))
        lines.append(row("frame", self.launches, self.gigabytes * 1e9, self.scratch))
        kernels = [(launch.bytes, part.name, launch.name) for part in self.parts for launch in part.kernels]
        lines.append("  TensorRT's largest kernels, in MB:")
        for moved, engine, name in sorted(kernels, reverse=True)[:_LARGEST_SHOWN]:
            lines.append(f"  {moved / 1e6:>9.1f}  {engine}: {name[:60]}")
        return lines


@dataclass(frozen=True)
class Plans:
    """The plans of diffdet's frame and of the frames that it is compared with, by name."""

    precision: str
    shape: Shape
    settings: Settings
    frames: dict[str, FramePlan]

    def to_json(self) -> dict[str, Any]:
        batch, height, width, boxes = self.shape
        about = {"tensorrt": planner().name, "compute_capability": CAPABILITY / 10, "precision": self.precision}
        shapes = {"batch": batch, "canvas_hw": (height, width), "steps": self.settings.steps, "boxes": boxes}
        plan = {name: frame.to_json() for name, frame in self.frames.items()}
        return {"family": self.settings.manifest.family, **about, **shapes, "plan": plan}

    def __str__(self) -> str:
        batch, height, width, boxes = self.shape
        lines = [
            f"The plan of {planner().name} for compute capability {CAPABILITY / 10}, in {self.precision}: "
            f"batch {batch}, {width} x {height}, steps {self.settings.steps}, boxes {boxes}",
            "Bytes are each launch's inputs and outputs, without caches: a model of cost, not a time.",
        ]
        for name, frame in self.frames.items():
            lines.append("")
            lines += [line.rstrip() for line in frame.table(name)]
        ours, peer = self.frames[OURS].gigabytes, self.frames[PEER].gigabytes
        lines += ["", f"{OURS} moves {ours:.3g} GB, which is {ours / peer:.0%} of the {peer:.3g} GB of {PEER}"]
        return "\n".join(lines)


def _resize(image: tuple[int, int], shape: Shape, settings: Settings) -> Part:
    """Count the resize kernel, which reads an RGB image of this (height, width) and writes its canvas."""
    rule, canvas = settings.manifest.resize, (shape.height, shape.width)
    kernel = Resize()
    kernel.set_sizes(image, rule.scaled(image), canvas, rule.antialias)
    moved = 3 * (image[0] * image[1] + canvas[0] * canvas[1])
    return Part("resize", len(kernel.launches()), moved, runs=shape.batch)


def _nms(shape: Shape, settings: Settings) -> Part:
    """Count NMS, which reads the boxes and scores, writes and reads its workspace, and writes rows of 7 floats."""
    candidates, classes = settings.pooled_steps * shape.boxes, len(settings.manifest.classes)
    kernel = Nms(steps=settings.groups, batch=shape.batch, boxes_per_step=candidates // settings.groups)
    kernel.classes = classes
    moved = 4 * shape.batch * candidates * (5 + classes + 7) + 2 * Nms.workspace_bytes(shape.batch, candidates)
    return Part("NMS", len(kernel.launches()), moved)


def _pooling(number: int, launch: Pooling, head: ir.Model, tensors: Mapping[str, int], steps: int) -> Part:
    """Count one launch of the pooling kernel. `tensors` gives each tensor's bytes by its name."""
    moved = sum(tensors[name] for name in (launch.boxes, *launch.maps, launch.output))
    if launch.filter is None:
        return Part(f"pooling {number}", 1, moved, steps)
    moved += tensors[launch.filter.narrow] + tensors[launch.filter.widen]
    moved += array_of(head.graph.initializers[launch.filter.parameters]).nbytes
    return Part(f"filtered pooling {number}", 1, moved, steps)


def _head(head: ir.Model, route: str, backbone: EnginePlan, shape: Shape, steps: int) -> list[Part]:
    """Count the head's engines and the poolings between them, on this route."""
    segments = lower_head(head, route)
    engines = {
        index: inspect(segment, shape) for index, segment in enumerate(segments) if isinstance(segment, ir.Model)
    }
    # Apart from weights, every tensor that a pooling touches is an input or an output of some engine.
    tensors = {name: size for engine in (backbone, *engines.values()) for name, size in engine.tensors.items()}
    parts, engine_count, kernel_count = [], 0, 0
    for index, segment in enumerate(segments):
        if isinstance(segment, ir.Model):
            engine_count += 1
            parts.append(Part.of(f"head {engine_count}" if len(engines) > 1 else "head", engines[index], steps))
        else:
            kernel_count += 1
            parts.append(_pooling(kernel_count, segment, head, tensors, steps))
    return parts


def plan_frames(bundle: Bundle, precision: str, settings: Settings, image: tuple[int, int], batch: int = 1) -> Plans:
    """Plan diffdet's frame and the peer's, for a batch of untiled images of this (height, width).

    The frames differ only in their heads. If the head's filters can be fused, the unfused frame is planned too.
    """
    planner()  # Without TensorRT-RTX this raises now, before the graphs are loaded.
    variant, settings = BundleAtPrecision(bundle, precision), settings.for_tile(image)
    shape = Shape(batch, *settings.manifest.resize.canvas(image), settings.boxes)
    models = at_precision(variant.graphs(), precision, variant.fp32_tensors)
    backbone = inspect(lower_backbone(models["backbone"]), shape)
    before, after = [_resize(image, shape, settings), Part.of("backbone", backbone)], [_nms(shape, settings)]
    head = models["head"]
    fused = head.clone()
    if precision != "fp32" and fuse_filters(fused):
        heads = {OURS: (fused, KERNEL), UNFUSED: (head.clone(), KERNEL), PEER: (head, STANDARD)}
    else:
        heads = {OURS: (head.clone(), KERNEL), PEER: (head, STANDARD)}
    frames = {
        name: FramePlan([*before, *_head(model, route, backbone, shape, settings.steps), *after])
        for name, (model, route) in heads.items()
    }
    return Plans(precision, shape, settings, frames)
