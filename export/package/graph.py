"""The whole detector as one graph: the backbone, the head once for each step, selection and NMS."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateInitializersPass, LiftConstantsToInitializersPass

from ...engine.backends.interface import Features, Step
from ...engine.bundle import Variant
from ...engine.graphs.editing import FLOAT, name_of, tidy
from ...engine.graphs.lowering import at_precision, lower_head
from ...engine.graphs.plan import STANDARD
from ...engine.graphs.pooling import use_cpu_form
from ...engine.sampling import denoise
from ...engine.settings import Settings
from ...errors import DiffdetError, check_whole
from ...geometry.resize import STRIDE
from .selection import MAX_TOP_K, detections
from .tracer import Traced, Tracer

INPUT, OUTPUT = "images", "output0"
CPU = "cpu"
MAX_SIDE, MAX_BATCH = 4096, 64
_MAX_PAIRS = 1 << 28  # of candidates in a batch; NMS holds a few float matrices of that size


@dataclass(frozen=True)
class Package:
    """All that is fixed in the file."""

    settings: Settings
    width: int
    height: int
    batch: int
    max_detections: int

    @classmethod
    def of(
        cls, settings: Settings, width: int, height: int, batch: int = 1, max_detections: int | None = None
    ) -> "Package":
        """The model sees the input's pixels as they are. By default the output has a row for each box."""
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
                "lower it or the boxes, or use ensemble 'last'"
            )
        return cls(settings, width, height, batch, max_detections)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, 3, self.height, self.width

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.max_detections, 6 if self.settings.manifest.upright else 7

    def metadata(self, precision: str) -> dict[str, str]:
        """As an end-to-end YOLO model has it: Python literals."""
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


class _Part:
    """The backbone or the head. Each call copies its nodes into the whole graph, and all copies share its weights."""

    def __init__(self, name: str, part: ir.Graph, whole: ir.Graph) -> None:
        self._name, self._part, self._whole, self._calls = name, part, whole, 0
        self._weights: dict[ir.Value, ir.Value] = {}
        for own in part.initializers.values():
            weight = ir.Value(name=f"{name}/{own.name}", type=own.type, shape=own.shape, const_value=own.const_value)
            whole.register_initializer(weight)
            self._weights[own] = weight

    def __call__(self, inputs: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        self._calls += 1
        prefix = f"{self._name}{self._calls}"
        copies = {**self._weights, **{own: inputs[name_of(own)] for own in self._part.inputs}}
        for number, node in enumerate(self._part):
            name = f"{prefix}/{node.op_type}{number}"
            outputs = [ir.Value(name=f"{name}.{index}") for index in range(len(node.outputs))]
            read = [None if own is None else copies[own] for own in node.inputs]
            attributes = list(node.attributes.values())
            self._whole.append(ir.Node(node.domain, node.op_type, read, attributes, outputs=outputs, name=name))
            copies.update(zip(node.outputs, outputs, strict=True))
        return {name_of(own): copies[own] for own in self._part.outputs}


def _detect(images: Traced, backbone: _Part, head: _Part, package: Package) -> Traced:
    xp, settings, batch = images.tracer, package.settings, package.batch
    manifest, shape = settings.manifest, (package.height, package.width)
    # The backbone begins by casting its bytes to float, so it takes floats as well.
    image = xp.pad(images * 255, (batch, 3, *manifest.resize.canvas(shape))).transpose(0, 2, 3, 1)
    size = xp.asarray([manifest.resize.extent(shape)] * batch).value
    features = {**backbone({"image": image.value, "size": size}), "size": size}

    def for_each_image(draw: np.ndarray | ir.Value) -> ir.Value:
        return draw if isinstance(draw, ir.Value) else xp.broadcast_to(draw, (batch, *draw.shape)).value

    def step(
        features: Features, state: np.ndarray | ir.Value, noise: np.ndarray, coefficients: np.ndarray, final: bool
    ) -> Step:
        inputs = {"state": for_each_image(state), "noise": for_each_image(noise)}
        return Step(**head({**features, **inputs, "coefficients": xp.asarray(coefficients).value}))

    pooled = list(denoise(step, features, settings.noise, settings.coefficients))[-settings.pooled_steps :]
    boxes = xp.concatenate([Traced(xp, own.boxes, (batch, settings.boxes, 5)) for own in pooled], 1)
    scores = [Traced(xp, own.scores, (batch, settings.boxes, len(manifest.classes))) for own in pooled]
    return detections(boxes, xp.concatenate(scores, 1), settings, package.width, package.height, package.max_detections)


def _lowered(variant: Variant, pooling: str) -> dict[str, ir.Model]:
    if pooling == CPU:
        if variant.precision == "fp16":
            raise DiffdetError("a CPU has no fp16; use fp32 or int8, or leave out --cpu")
        parts = at_precision(variant.graphs(cpu=True), "fp32", {})  # a CPU's INT8 graphs are FP32 between their layers
        use_cpu_form(parts["head"])
        return parts
    parts = at_precision(variant.graphs(), variant.precision, variant.wide)
    (head,) = lower_head(parts["head"], pooling)
    assert isinstance(head, ir.Model)
    return {**parts, "head": head}


def assemble(variant: Variant, package: Package, pooling: str = STANDARD) -> ir.Model:
    """The one graph. `pooling` is STANDARD for any runtime, PLUGIN for TensorRT with our plugin, or CPU."""
    parts = _lowered(variant, pooling)
    opsets = dict(parts["head"].opset_imports)
    opsets[""] = max(part.opset_imports[""] for part in parts.values())  # 18 or 19, which differ only in their types
    images = ir.val(INPUT, FLOAT, package.input_shape)
    graph = ir.Graph([images], [], nodes=[], opset_imports=opsets, name="diffdet")
    backbone, head = (_Part(name, parts[name].graph, graph) for name in ("backbone", "head"))
    output = _detect(Traced(Tracer(graph), images, package.input_shape), backbone, head, package).value
    output.name, output.type, output.shape = OUTPUT, ir.TensorType(FLOAT), ir.Shape(package.output_shape)
    graph.outputs.append(output)

    model = ir.Model(
        graph,
        ir_version=parts["head"].ir_version,
        producer_name="diffdet",
        functions=list(parts["head"].functions.values()),
        metadata_props=package.metadata(variant.precision),
    )
    tidy(model)
    LiftConstantsToInitializersPass(size_limit=0)(model)
    DeduplicateInitializersPass()(model)
    return model
