"""Assembles the whole detector as one graph: the backbone, the head once for each step, selection and NMS."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import (
    DeduplicateInitializersPass,
    InlinePass,
    LiftConstantsToInitializersPass,
    RemoveUnusedOpsetsPass,
)

from ...engine.backends.interface import Features, Step
from ...engine.bundle import BundleAtPrecision
from ...engine.graphs.cpu import TABLE, for_cpu
from ...engine.graphs.editing import FLOAT, add_node, name_of, parse, sort_and_prune
from ...engine.graphs.lowering import at_precision, lower_backbone, lower_head
from ...engine.graphs.plan import STANDARD
from ...engine.graphs.pooling import use_standard_operators
from ...engine.sampling import denoise
from ...engine.settings import Settings
from ...errors import DiffdetError, check_whole
from ...geometry.resize import STRIDE
from .biases import separate_biases
from .selection import MAX_TOP_K, detections
from .tracer import Traced, Tracer

INPUT, OUTPUT = "images", "output0"
CPU = "cpu"
"""A route for pooling that only packages have, beside `plan.STANDARD` and `plan.PLUGIN`: the CPU's lowered graphs."""
MAX_SIDE, MAX_BATCH = 4096, 64
_MAX_PAIRS = 1 << 28  # NMS holds a few float matrices with one entry for each pair of candidates in the batch.


@dataclass(frozen=True)
class Package:
    """The settings and shapes that are fixed in a packaged model."""

    settings: Settings
    width: int
    height: int
    batch: int
    max_detections: int

    @classmethod
    def of(
        cls, settings: Settings, width: int, height: int, batch: int = 1, max_detections: int | None = None
    ) -> "Package":
        """Check the sizes, and adapt the settings to a model that never scales its input.

        By default the output has one row for each box.
        """
        check_whole("the width", width, STRIDE, MAX_SIDE)
        check_whole("the height", height, STRIDE, MAX_SIDE)
        check_whole("batch", batch, 1, MAX_BATCH)
        side = max(width, height)
        unscaled = replace(settings.manifest.resize, long_side=side, short_side=side, enlarge=False)
        settings = replace(settings.with_resize(unscaled).for_tile((height, width)), follows_image=False)
        if max_detections is None:
            max_detections = min(settings.boxes, MAX_TOP_K)
        check_whole("max-detections", max_detections, 1, MAX_TOP_K)
        candidates = min(settings.pooled_steps * settings.boxes, MAX_TOP_K)
        if batch * candidates**2 > _MAX_PAIRS:
            raise DiffdetError(
                f"with {candidates} candidates for NMS the batch can be {_MAX_PAIRS // candidates**2} at most; "
                "lower --batch or --boxes, or use --ensemble last"
            )
        return cls(settings, width, height, batch, max_detections)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, 3, self.height, self.width

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.max_detections, 6 if self.settings.manifest.upright else 7

    def metadata(self, precision: str) -> dict[str, str]:
        """Return the ONNX metadata in the form that end-to-end YOLO models use, where values are Python literals."""
        manifest = self.settings.manifest
        return {
            "description": f"diffdet {manifest.family}, {precision}, {self.settings}, score {self.settings.score:g}",
            "task": "detect" if manifest.upright else "obb",
            "names": repr(dict(enumerate(manifest.classes))),
            "imgsz": repr([self.height, self.width]),
            "stride": str(math.gcd(STRIDE, self.height, self.width)),  # clients round `imgsz` up to a multiple of it
            "batch": str(self.batch),
            "channels": "3",
            "end2end": "True",
        }


class _Subgraph:
    """The backbone or the head. Each call copies its nodes into the target graph, and all copies share its weights."""

    def __init__(self, name: str, source: ir.Graph, target: ir.Graph) -> None:
        self._name, self._source, self._target = name, source, target
        self._numbers = itertools.count()
        self._weights: dict[ir.Value, ir.Value] = {}
        for weight in source.initializers.values():
            copy = ir.Value(
                name=f"{name}/{weight.name}", type=weight.type, shape=weight.shape, const_value=weight.const_value
            )
            target.register_initializer(copy)
            self._weights[weight] = copy

    def __call__(self, inputs: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """Append a copy that reads these `inputs`, and return its outputs by name."""
        copies = self._weights | {value: inputs[name_of(value)] for value in self._source.inputs}
        self._target.extend([self._copy_node(node, copies) for node in self._source])
        return {name_of(value): copies[value] for value in self._source.outputs}

    def _new_name(self, kind: str) -> str:
        return f"{self._name}/{kind}{next(self._numbers)}"

    def _copy_node(self, node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
        """Return a copy of a node. `copies` maps the source's values to their copies, and gains the node's outputs."""
        attributes = []
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                attributes.append(ir.AttrGraph(attribute.name, self._copy_body(attribute.as_graph(), copies)))
            else:
                attributes.append(attribute)
        inputs = [None if value is None else copies[value] for value in node.inputs]
        name = self._new_name(node.op_type)
        outputs = [ir.Value(name=f"{name}.{index}") for index in range(len(node.outputs))]
        copies.update(zip(node.outputs, outputs, strict=True))
        return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name)

    def _copy_body(self, body: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Graph:
        """Return a copy of a Scan's body. Only the CPU's lowered graphs have Scans."""
        inputs = [ir.Value(name=self._new_name("turn")) for _ in body.inputs]
        copies.update(zip(body.inputs, inputs, strict=True))
        nodes = [self._copy_node(node, copies) for node in body]
        return ir.Graph(inputs, [copies[value] for value in body.outputs], nodes=nodes, name=body.name)


def _add_table(xp: Tracer, head: ir.Graph, features: dict[str, ir.Value]) -> None:
    """Add the table of all feature maps' cells to `features`, if the head reads one, as the CPU's head does."""
    shapes = {name_of(value): value.shape or () for value in head.inputs}
    if TABLE in shapes:
        maps = [value for name, value in features.items() if len(shapes.get(name, ())) == 4]
        cells = [add_node(xp.graph, "Flatten", [value], f"{value.name}.cells", axis=3) for value in maps]
        features[TABLE] = add_node(xp.graph, "Concat", cells, TABLE, axis=0)


def _detect(images: Traced, parts: Mapping[str, ir.Model], package: Package) -> Traced:
    """Trace the detector on `images` (batch, 3, height, width), and return the output's rows."""
    xp, settings, batch = images.tracer, package.settings, package.batch
    backbone, head = (_Subgraph(name, parts[name].graph, xp.graph) for name in ("backbone", "head"))
    manifest, shape = settings.manifest, (package.height, package.width)
    # The backbone begins by casting its bytes to float, so it takes floats as well.
    image = xp.pad(images * 255, (batch, 3, *manifest.resize.canvas(shape))).transpose(0, 2, 3, 1)
    size = xp.asarray(np.array([manifest.resize.extent(shape)] * batch, np.float32)).value
    features = {**backbone({"image": image.value, "size": size}), "size": size}
    _add_table(xp, parts["head"].graph, features)

    def for_each_image(draw: np.ndarray | ir.Value) -> ir.Value:
        return draw if isinstance(draw, ir.Value) else xp.broadcast_to(draw, (batch, *draw.shape)).value

    def step(
        features: Features, state: np.ndarray | ir.Value, noise: np.ndarray, coefficients: np.ndarray, final: bool
    ) -> Step:
        inputs = {"state": for_each_image(state), "noise": for_each_image(noise)}
        return Step(**head({**features, **inputs, "coefficients": xp.asarray(coefficients).value}))

    pooled = list(denoise(step, features, settings.noise, settings.coefficients))[-settings.pooled_steps :]
    boxes = xp.concatenate([Traced(xp, result.boxes, (batch, settings.boxes, 5)) for result in pooled], 1)
    scores = [Traced(xp, result.scores, (batch, settings.boxes, len(manifest.classes))) for result in pooled]
    return detections(boxes, xp.concatenate(scores, 1), settings, package.width, package.height, package.max_detections)


def _lowered(variant: BundleAtPrecision, pooling: str) -> dict[str, ir.Model]:
    """Return the backbone and the head, lowered for this route of pooling."""
    if pooling == CPU:
        if variant.precision == "fp16":
            raise DiffdetError("a CPU has no fp16; use fp32 or int8, or leave out --cpu")
        parts = {name: parse(content) for name, content in for_cpu(variant.graphs(cpu=True)).items()}
        for part in parts.values():
            InlinePass()(part)
        return parts
    parts = at_precision(variant.graphs(), variant.precision, variant.fp32_tensors)
    lower_backbone(parts["backbone"])
    for part in parts.values():
        separate_biases(part)
    if pooling == STANDARD and variant.precision == "fp32":
        use_standard_operators(parts["head"])  # CPUs run this file too, and `lower_head` would slow them down.
    else:
        lower_head(parts["head"], pooling)  # On these routes it rewrites the head in place.
    return parts


def assemble(variant: BundleAtPrecision, package: Package, pooling: str = STANDARD) -> ir.Model:
    """Return the whole detector as one model.

    `pooling` is STANDARD for any runtime, PLUGIN for TensorRT with diffdet's plugin, or CPU for ONNX Runtime.
    """
    parts = _lowered(variant, pooling)
    opsets = dict(parts["head"].opset_imports)
    opsets[""] = max(part.opset_imports[""] for part in parts.values())  # 18 or 19, which differ only in their types
    images = ir.val(INPUT, FLOAT, package.input_shape)
    graph = ir.Graph([images], [], nodes=[], opset_imports=opsets, name="diffdet")
    output = _detect(Traced(Tracer(graph), images, package.input_shape), parts, package).value
    output.name, output.type, output.shape = OUTPUT, ir.TensorType(FLOAT), ir.Shape(package.output_shape)
    graph.outputs.append(output)

    model = ir.Model(
        graph,
        ir_version=parts["head"].ir_version,
        producer_name="diffdet",
        metadata_props=package.metadata(variant.precision),
    )
    sort_and_prune(model)
    LiftConstantsToInitializersPass(size_limit=0)(model)
    DeduplicateInitializersPass()(model)
    RemoveUnusedOpsetsPass()(model)
    return model
