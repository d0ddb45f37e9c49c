"""Calibrates a bundle on unlabelled images: measures ranges and overflows, chooses blocks, and stores the result."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.drawing import write_picture
from ..data.images import open_image
from ..data.progress import progress
from ..data.simulation import radar_scene
from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.bundle import PROBE, Bundle, BundleAtPrecision, Calibration
from ..engine.bundle.calibration import int8_file
from ..engine.checks import probe
from ..engine.graphs.cpu import for_cpu
from ..engine.sampling import Job, Sampler
from ..engine.settings import Options, Settings
from ..engine.tiling import Tile, cut
from ..errors import DiffdetError, plural
from .layers import Layers
from .mixed_precision import HeldOutImages, Quantiser, choose_kept_blocks
from .observer import Observer

MIN_TILES, MAX_HELD_OUT = 8, 32
_STEP_COUNTS = (1, 2, 3, 4, 5, 8)  # tiles take these in rotation, so the head meets timesteps from 999 down to 124


def _tiles(paths: Sequence[Path], settings: Settings) -> Iterator[Tile]:
    for path in paths:
        scene = open_image(path, settings.read_options)
        yield from cut(scene, settings.tiling(scene.shape))


def _observe(observer: Observer, paths: Sequence[Path], settings: Settings) -> list[np.ndarray]:
    """Run most of the tiles through the observer. Return the held-out others, which are spread evenly among them."""
    total = sum(len(settings.tiling(open_image(path, settings.read_options).shape)) for path in paths)
    unit = "image" if total == len(paths) else "tile"
    if total < MIN_TILES:
        raise DiffdetError(
            f"there are too few {unit}s to calibrate on: {total}; give at least {MIN_TILES}, and better 200"
        )
    step_counts = itertools.cycle(sorted({*_STEP_COUNTS, settings.steps}) if settings.manifest.timesteps else [1])
    held_out: list[np.ndarray] = []
    hold_out_every = max(4, total // MAX_HELD_OUT)
    used = 0
    for tile in progress(_tiles(paths, settings), "measuring ranges", total, unit):
        if tile.is_blank:
            continue
        used += 1
        if used % hold_out_every == 2 and len(held_out) < MAX_HELD_OUT:
            held_out.append(np.array(tile.pixels))
            continue
        # Only the tensors matter here, so the ensemble and the score leave NMS next to nothing to do.
        tile_settings = replace(settings, steps=next(step_counts), seed=used, ensemble="last", score=1)
        Sampler(observer).start(Job([tile.pixels], tile_settings))
    if used < MIN_TILES:
        blank = f"{total - used} of the {plural(total, unit)} {'is' if total - used == 1 else 'are'} blank"
        raise DiffdetError(f"{blank}; give at least {MIN_TILES} that are not")
    return held_out


def calibrate(bundle: Bundle, paths: Sequence[Path], method: str, tolerance: float, options: Options) -> Calibration:
    """Calibrate a bundle for INT8 and FP16, and store the result. Nothing is written until all has been measured.

    Args:
        bundle: The exported model.
        paths: Image files like those that the model will meet.
        method: How each activation's range is chosen: one of `METHODS`.
        tolerance: The percentage of the held-out detections that INT8 may change beyond chance.
        options: How the images are read and tiled.

    Returns:
        The stored calibration.

    Raises:
        DiffdetError: There are too few images, one cannot be read, or the result cannot be written.
    """
    Calibration.folder_for(bundle)  # raises now if it could not be written later
    settings = Settings.of(bundle.manifest, {**options, "score": 0})
    fp32_graphs = BundleAtPrecision(bundle, "fp32").graphs()
    layers = {name: Layers(name, graph) for name, graph in fp32_graphs.items()}

    observer = Observer(layers)
    held_out_tiles = _observe(observer, paths, settings)
    observed_tiles = observer.observed["backbone"].runs
    quantiser = Quantiser(layers, observer.observed, method, settings.steps)
    del observer  # frees its sessions

    held_out = HeldOutImages(held_out_tiles, settings, OnnxRuntimeBackend.of(for_cpu(fp32_graphs)))
    kept, loss = choose_kept_blocks(quantiser, held_out, tolerance)
    errors = probe.measure(quantiser.backend(kept, cpu=False), bundle.read(PROBE))
    calibration = Calibration(
        graphs=bundle.manifest.graphs_hash,
        method=method,
        images=observed_tiles,
        held_out=len(held_out_tiles),
        loss=loss,
        kept=kept,
        int8_share=quantiser.int8_share(kept),
        fp32_tensors=quantiser.fp32_tensors,
        probe_errors={name: error for name, error in errors if np.isfinite(error)},
    )
    files = {}
    for cpu in (False, True):
        for name, graph in quantiser.graphs(kept, cpu).items():
            files[int8_file(name, cpu)] = graph
    return calibration.write(bundle, files)


def calibrate_for_timing(path: Path) -> None:
    """Put all of a benchmark's model in INT8, once. Its weights are random, so it has no accuracy to keep."""
    bundle = Bundle.open(path)
    if BundleAtPrecision(bundle, "int8").folder:
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{seed}.png") for seed in range(MIN_TILES)]
        for seed, image in enumerate(paths):
            write_picture(image, radar_scene(128, 1024, seed)[0])
        calibrate(bundle, paths, "max", tolerance=100, options={"boxes": 100})
