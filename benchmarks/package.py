"""Times the one-file detector against the detector, both on ONNX Runtime's CPU provider in FP32.

python -m diffdet.benchmarks.package IMAGE [--model BUNDLE] [--steps N] [--boxes N] [--ensemble all] [--runs N]
"""

import functools
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..data.images import read_image, resize
from ..engine import ENSEMBLES
from ..engine.backends.onnxruntime import Session
from ..engine.bundle import Bundle, BundleAtPrecision
from ..engine.detector import Detector
from ..engine.graphs.editing import serialise
from ..engine.graphs.plan import STANDARD
from ..engine.settings import Options
from ..export.package.graph import CPU, INPUT, Package, assemble
from ..export.package.writing import as_input


def median_times(calls: dict[str, Callable[[], object]], runs: int) -> dict[str, float]:
    """Return each call's median processor time in seconds. The calls are interleaved, after one warm-up each."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(runs + 1):
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    return {name: float(np.median(durations[1:])) for name, durations in times.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="the image to detect in, which also sets the package's size")
    parser.add_argument("--model", type=Path, help="a bundle (default: the built-in model)")
    parser.add_argument("--steps", type=int, help="DDIM steps (default: the bundle's)")
    parser.add_argument("--boxes", type=int, help="noisy boxes (default: the bundle's)")
    parser.add_argument("--ensemble", choices=ENSEMBLES, help="the steps that reach NMS (default: the bundle's)")
    parser.add_argument("--runs", type=int, default=20, help="timed runs of each form (default: 20)")
    args = parser.parse_args()

    bundle = Bundle.open(args.model)
    image = resize(read_image(args.image), bundle.manifest.resize)
    options: Options = {"steps": args.steps, "boxes": args.boxes, "ensemble": args.ensemble, "tile": 0}
    with Detector(args.model, "onnxruntime", "fp32") as detector:
        package = Package.of(detector.settings(**options), width=image.shape[1], height=image.shape[0])
        options["boxes"] = package.settings.boxes
        calls: dict[str, Callable[[], object]] = {"detector": lambda: detector(image, **options)}
        for name, pooling in (("model.onnx", STANDARD), ("model.onnx with --cpu", CPU)):
            session = Session(serialise(assemble(BundleAtPrecision(bundle, "fp32"), package, pooling)))
            calls[name] = functools.partial(session, {INPUT: as_input(image, package)})
        times = median_times(calls, args.runs)
    print(f"{detector.family}, {package.width}x{package.height}, {package.settings}")
    for name, seconds in times.items():
        print(f"{name:<22}{1000 * seconds:9.1f} ms{seconds / times['detector']:7.2f}")


if __name__ == "__main__":
    main()
