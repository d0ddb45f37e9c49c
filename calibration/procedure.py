"""From unlabelled images to a stored calibration: ranges, overflows, and the blocks that INT8 would harm."""

import itertools
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.drawing import write_picture
from ..data.images import open_image
from ..data.progress import progress
from ..data.results import Detections
from ..data.simulation import radar_scene
from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.backends.simulator import simulate
from ..engine.bundle import PROBE, Bundle, Calibration, Variant
from ..engine.bundle.calibration import int8_file
from ..engine.checks import probe, tensors
from ..engine.checks.detections import Agreement, compare, dithered
from ..engine.graphs.cpu import for_cpu
from ..engine.postprocess import to_detections
from ..engine.sampling import Job, Sampler
from ..engine.settings import Options, Settings
from ..engine.tiling import Tile, cut
from ..errors import DiffdetError
from .layers import Layers, result_of
from .observer import Observer, Watched
from .placement import insert_quantisers

log = logging.getLogger(__name__)
FEWEST, MOST_HELD_OUT = 8, 32
_STEPS = (1, 2, 3, 4, 5, 8)  # images take these in turn, so the head meets timesteps from 999 down to 124


def _tiles(paths: Sequence[Path], settings: Settings) -> Iterator[Tile]:
    for path in paths:
        scene = open_image(path, settings.read_options)
        yield from cut(scene, settings.tiling(scene.shape))


def _detect(backend: OnnxRuntimeBackend, tile: np.ndarray, settings: Settings) -> Detections:
    (rows,) = Sampler(backend).start(Job([tile], settings)).wait()
    return to_detections(rows, tile.shape, settings)


def _observe(observer: Observer, paths: Sequence[Path], settings: Settings) -> list[np.ndarray]:
    """Watch real DDIM runs on most of the tiles. Returns the others, which are spread evenly among them."""
    total = sum(len(settings.tiling(open_image(path, settings.read_options).shape)) for path in paths)
    if total < FEWEST:
        raise DiffdetError(f"{total} images are too few to calibrate on; give at least {FEWEST}, and better 200")
    steps = itertools.cycle(sorted({*_STEPS, settings.steps}) if settings.manifest.timesteps else [1])
    held_out: list[np.ndarray] = []
    used, every = 0, max(4, total // MOST_HELD_OUT)
    for tile in progress(_tiles(paths, settings), "measuring ranges", total):
        if tile.is_blank:
            continue
        used += 1
        if used % every == 2 and len(held_out) < MOST_HELD_OUT:
            held_out.append(np.array(tile.pixels))
            continue
        job = Job([tile.pixels], replace(settings, steps=next(steps), seed=used, ensemble="last", score=1))
        Sampler(observer).start(job)
    if used < FEWEST:
        raise DiffdetError(f"{total - used} of the {total} images are blank; give at least {FEWEST} real ones")
    return held_out


class Trials:
    """Tries sets of floating-point blocks on the held-out images."""

    def __init__(self, layers: dict[str, Layers], watched: dict[str, Watched], method: str, settings: Settings) -> None:
        self._layers, self._settings = layers, settings
        self._limits = {name: own.limits(method) for name, own in watched.items()}
        self.fp32_tensors = {name: own.fp32_tensors() for name, own in watched.items()}
        # Per frame at the bundle's own number of steps.
        runs = {name: own.runs / (settings.steps if name == "head" else 1) for name, own in watched.items()}
        self._macs = {(name, node): n / runs[name] for name, own in watched.items() for node, n in own.macs.items()}
        self._placed: dict[tuple[str, bool], tuple[set[str], bytes]] = {}  # the latest, as a full-size head takes long
        self.blocks = [block for own in layers.values() for block in own.blocks]

    def overflowing(self) -> list[str]:
        """The blocks that touch a tensor too large for FP16, in which an engine holds its scales."""
        layers = self._layers.items()
        return [
            block
            for name, own in layers
            for block in own.blocks
            if own.touched_by(block) & set(self.fp32_tensors[name])
        ]

    def share(self, kept: Collection[str]) -> float:
        chosen = [(name, result_of(node)) for name, own in self._layers.items() for node in own.chosen(kept)]
        return sum(self._macs[key] for key in chosen) / sum(self._macs.values())

    def graphs(self, kept: Collection[str], cpu: bool) -> dict[str, bytes]:
        for name, own in self._layers.items():
            mine = own.blocks.keys() & set(kept)
            if (name, cpu) not in self._placed or self._placed[name, cpu][0] != mine:
                self._placed[name, cpu] = mine, insert_quantisers(own, self._limits[name], mine, cpu)
        return {name: self._placed[name, cpu][1] for name in self._layers}

    def backend(self, kept: Collection[str], cpu: bool) -> OnnxRuntimeBackend:
        graphs = self.graphs(kept, cpu)
        if cpu:
            return OnnxRuntimeBackend.of(for_cpu(graphs), "int8")
        return simulate(graphs, "int8", self.fp32_tensors)


def _fewest_kept(
    trials: Trials, images: list[np.ndarray], settings: Settings, fp32: OnnxRuntimeBackend, tolerance: float
) -> tuple[list[str], float]:
    """The most harmful blocks, as few as bring the loss within tolerance for TensorRT and for a CPU; and that loss."""
    reference = [_detect(fp32, image, settings) for image in images]
    chance = compare(reference, [_detect(fp32, dithered(image), settings) for image in images])

    job = Job(images[:1], settings)
    maps = {name: x for name, x in fp32.backbone(job.pixels(), job.sizes).items() if name != tensors.CONDITIONS}

    def agreement(backend: OnnxRuntimeBackend, count: int = len(images)) -> Agreement:
        return compare(reference[:count], [_detect(backend, image, settings) for image in images[:count]])

    def loss_on(backend: OnnxRuntimeBackend) -> float:
        """Among few detections chance can hide even gross harm, so ruined feature maps count as losing all."""
        own = backend.backbone(job.pixels(), job.sizes)
        sound = all(tensors.error(name, own[name], x) <= tensors.INT8_MAP_ERROR for name, x in maps.items())
        return agreement(backend).loss(chance) if sound else 100.0

    def loss(kept: list[str]) -> float:
        first = loss_on(trials.backend(kept, cpu=True))
        return first if first > tolerance else max(first, loss_on(trials.backend(kept, cpu=False)))

    forced = trials.overflowing()
    if (lost := loss(forced)) <= tolerance:
        return forced, lost
    log.info("with all blocks in INT8, %.1f%% of the detections are lost; measuring each block", lost)
    free = [block for block in trials.blocks if block not in forced]
    harm = {
        block: agreement(trials.backend(set(trials.blocks) - {block}, cpu=True), MOST_HELD_OUT // 4).drift
        for block in progress(free, "measuring blocks", len(free), "block")
    }
    ranked, losses = forced + sorted(free, key=lambda block: -harm[block]), {}
    low, high, reach = len(forced), len(ranked), 1  # `low` blocks are too few, and `high` enough
    while high - low > 1:
        count = min(low + reach, (low + high) // 2)
        losses[count] = loss(ranked[:count])
        low, high, reach = (low, count, reach) if losses[count] <= tolerance else (count, high, 2 * reach)
    return ranked[:high], losses.get(high, 0.0)


def calibrate(bundle: Bundle, paths: Sequence[Path], method: str, tolerance: float, options: Options) -> Calibration:
    """Nothing is written until all has been measured."""
    Calibration.folder_for(bundle)
    settings = Settings.of(bundle.manifest, {**options, "score": 0})
    contents = Variant(bundle, "fp32").graphs()
    layers = {name: Layers(name, content) for name, content in contents.items()}
    observer = Observer(layers)
    held_out = _observe(observer, paths, settings)
    trials, observed = Trials(layers, observer.watched, method, settings), observer.watched["backbone"].runs
    del observer
    kept, lost = _fewest_kept(trials, held_out, settings, OnnxRuntimeBackend.of(for_cpu(contents)), tolerance)
    errors = probe.measure(trials.backend(kept, cpu=False), bundle.read(PROBE))
    calibration = Calibration(
        graphs=bundle.manifest.graphs,
        method=method,
        images=observed,
        held_out=len(held_out),
        loss=lost,
        kept=kept,
        int8_share=trials.share(kept),
        fp32_tensors=trials.fp32_tensors,
        probe_errors={name: error for name, error in errors if np.isfinite(error)},
    )
    files = {int8_file(name, cpu): graph for cpu in (False, True) for name, graph in trials.graphs(kept, cpu).items()}
    return calibration.write(bundle, files)


def calibrate_for_timing(path: Path) -> None:
    """Put all of a benchmark's model in INT8, once. Its weights are random, so it has no accuracy to keep."""
    if not Variant(bundle := Bundle.open(path), "int8").folder:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{seed}.png") for seed in range(FEWEST)]
            for seed, image in enumerate(paths):
                write_picture(image, radar_scene(128, 1024, seed)[0])
            calibrate(bundle, paths, "max", 100, {"boxes": 100})
