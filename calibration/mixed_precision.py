"""Chooses the blocks that stay in floating point, by trying INT8 on held-out images."""

import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..data.progress import progress
from ..data.results import Detections
from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.backends.simulator import simulate
from ..engine.checks import tensors
from ..engine.checks.detections import Agreement, compare, dithered
from ..engine.graphs.cpu import for_cpu
from ..engine.postprocess import to_detections
from ..engine.sampling import Job, Sampler
from ..engine.settings import Settings
from .layers import Layers, output_name
from .observer import ObservedGraph
from .placement import insert_quantisers

log = logging.getLogger(__name__)
_RANKING_IMAGES = 8  # each block's harm is measured on only this many, since there are many blocks


class Quantiser:
    """Makes INT8 graphs from the observed ranges, with any set of blocks `kept` in floating point."""

    def __init__(
        self, layers: Mapping[str, Layers], observed: Mapping[str, ObservedGraph], method: str, steps: int
    ) -> None:
        self._layers = layers
        self._limits = {name: graph.limits(method) for name, graph in observed.items()}
        self.fp32_tensors = {name: graph.fp32_tensors() for name, graph in observed.items()}
        self.blocks = [block for graph in layers.values() for block in graph.blocks]
        # Each layer's multiply-accumulates in a frame, in which the backbone runs once and the head `steps` times.
        self._macs: dict[tuple[str, str], float] = {}
        for name, graph in observed.items():
            frames = graph.runs / steps if name == "head" else graph.runs
            for layer, macs in graph.macs.items():
                self._macs[name, layer] = macs / frames
        # The latest graph of each name and placement, with its kept blocks: quantising a full-size head takes long.
        self._latest: dict[tuple[str, bool], tuple[set[str], bytes]] = {}

    def overflowing_blocks(self) -> list[str]:
        """Return the blocks that touch a tensor too large for FP16, which is the type of an engine's scales."""
        return [
            block
            for name, layers in self._layers.items()
            for block in layers.blocks
            if layers.touched_by(block) & set(self.fp32_tensors[name])
        ]

    def int8_share(self, kept: Collection[str]) -> float:
        """Return the fraction of a frame's multiply-accumulates that run in INT8."""
        in_int8 = [
            self._macs[name, output_name(layer)]
            for name, layers in self._layers.items()
            for layer in layers.int8_layers(kept)
        ]
        return sum(in_int8) / sum(self._macs.values())

    def graphs(self, kept: Collection[str], cpu: bool) -> dict[str, bytes]:
        """Return the serialised backbone and head, with Q/DQ nodes placed for a CPU or for TensorRT."""
        graphs = {}
        for name, layers in self._layers.items():
            kept_here = layers.blocks.keys() & set(kept)
            latest_kept, graph = self._latest.get((name, cpu), (None, b""))
            if latest_kept != kept_here:
                graph = insert_quantisers(layers, self._limits[name], kept_here, cpu)
                self._latest[name, cpu] = kept_here, graph
            graphs[name] = graph
        return graphs

    def backend(self, kept: Collection[str], cpu: bool) -> OnnxRuntimeBackend:
        """Return a back end that runs those graphs: with integer kernels for a CPU, or as TensorRT's simulation."""
        graphs = self.graphs(kept, cpu)
        if cpu:
            return OnnxRuntimeBackend.of(for_cpu(graphs), "int8")
        return simulate(graphs, "int8", self.fp32_tensors)


class HeldOutImages:
    """Images that gave no ranges, with their FP32 results, against which an INT8 back end is measured."""

    def __init__(self, images: Sequence[np.ndarray], settings: Settings, fp32: OnnxRuntimeBackend) -> None:
        self._images, self._settings = images, settings
        self._reference = [self._detect(fp32, image) for image in images]
        self._chance = compare(self._reference, [self._detect(fp32, dithered(image)) for image in images])
        self._reference_maps = self._feature_maps(fp32)

    def _detect(self, backend: OnnxRuntimeBackend, image: np.ndarray) -> Detections:
        (rows,) = Sampler(backend).start(Job([image], self._settings)).wait()
        return to_detections(rows, image.shape, self._settings)

    def _feature_maps(self, backend: OnnxRuntimeBackend) -> dict[str, np.ndarray]:
        """Return the first image's feature maps."""
        job = Job([self._images[0]], self._settings)
        outputs = backend.backbone(job.pixels(), job.sizes)
        return {name: values for name, values in outputs.items() if name != tensors.CONDITIONS}

    def agreement(self, backend: OnnxRuntimeBackend, count: int) -> Agreement:
        """Compare the back end's detections with FP32's, on the first `count` images."""
        return compare(self._reference[:count], [self._detect(backend, image) for image in self._images[:count]])

    def loss(self, backend: OnnxRuntimeBackend) -> float:
        """Return the percentage of the detections that the back end changes beyond chance.

        Among few detections, chance can hide even gross harm. So a ruined feature map counts as losing all of them.
        """
        maps = self._feature_maps(backend)
        for name, expected in self._reference_maps.items():
            if not tensors.error(name, maps[name], expected) <= tensors.INT8_MAP_ERROR:
                return 100.0
        return self.agreement(backend, len(self._images)).loss(self._chance)


def _worst_loss(quantiser: Quantiser, held_out: HeldOutImages, kept: Collection[str], tolerance: float) -> float:
    """Return the larger of the CPU's loss and TensorRT's. If the CPU's is too large already, skip the simulation."""
    on_cpu = held_out.loss(quantiser.backend(kept, cpu=True))
    if on_cpu > tolerance:
        return on_cpu
    return max(on_cpu, held_out.loss(quantiser.backend(kept, cpu=False)))


def _by_harm(quantiser: Quantiser, held_out: HeldOutImages, blocks: Sequence[str]) -> list[str]:
    """Sort the blocks by how far each moves the scores when it alone is in INT8, the most harmful first."""
    harm = {}
    for block in progress(blocks, "measuring blocks", len(blocks), "block"):
        backend = quantiser.backend(set(quantiser.blocks) - {block}, cpu=True)
        harm[block] = held_out.agreement(backend, _RANKING_IMAGES).drift
        del backend  # so that two are never in memory together
    return sorted(blocks, key=lambda block: -harm[block])


def choose_kept_blocks(quantiser: Quantiser, held_out: HeldOutImages, tolerance: float) -> tuple[list[str], float]:
    """Return the fewest blocks to keep in floating point for a loss within `tolerance` percent, and that loss."""
    overflowing = quantiser.overflowing_blocks()
    loss = _worst_loss(quantiser, held_out, overflowing, tolerance)
    if loss <= tolerance:
        return overflowing, loss
    log.info("with all blocks in INT8, %.1f%% of the detections change; measuring each block", loss)
    others = [block for block in quantiser.blocks if block not in overflowing]
    ranked = overflowing + _by_harm(quantiser, held_out, others)

    # A few blocks are usually enough, so the search takes doubling strides from the low end before it bisects.
    too_few, enough, stride = len(overflowing), len(ranked), 1
    loss_when_enough = 0.0  # with every block kept, nothing is in INT8
    while enough - too_few > 1:
        count = min(too_few + stride, (too_few + enough) // 2)
        loss = _worst_loss(quantiser, held_out, ranked[:count], tolerance)
        if loss <= tolerance:
            enough, loss_when_enough = count, loss
        else:
            too_few, stride = count, 2 * stride
    return ranked[:enough], loss_when_enough
