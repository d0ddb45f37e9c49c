"""Compare every back end and precision that runs here with FP32."""

import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine import BACKENDS, PRECISIONS
from . import options
from .options import one_of, several

if TYPE_CHECKING:
    from ..benchmarks.verification import Verdict

_SIMULATED_SCENES = 6


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add("--dataset", type=Path, help="labelled images, which add AP; with only --images, unlabelled ones")
    options.add_dataset(parser)
    add("--backend", type=several(one_of(BACKENDS)), metavar="B,B", help="default: all that run here")
    add("--precision", type=several(one_of(PRECISIONS)), metavar="P,P", help="default: all; int8 if calibrated")
    options.add_sampling(parser)
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    options.add_scenes(parser)


def _row(verdict: "Verdict", result: str) -> str:
    figures = (
        verdict.worst("backbone"),
        verdict.worst("head"),
        verdict.changed,
        verdict.accuracy and verdict.accuracy.mean.ap50,
    )
    cells = [
        f"{'' if x is None else format(x, form):>10}"
        for x, form in zip(figures, (".1e", ".1e", ".1f", ".2f"), strict=True)
    ]
    if len(verdict.falls) > 1:
        result += "; by seed, AP50 changes by " + ", ".join(f"{-fall:+.2f}" for fall in verdict.falls)
    return f"{verdict.backend:<12}{verdict.precision:<5}{''.join(cells)}  {'FAILED' if verdict.failure else result}"


def _record(verdict: "Verdict") -> dict[str, Any]:
    tensors = {name: error if math.isfinite(error) else None for name, error in verdict.tensors.items()}
    return {**asdict(verdict), "tensors": tensors, "accuracy": verdict.accuracy and verdict.accuracy.to_json()}


def run(args: Namespace) -> int:
    from ..benchmarks import accuracy
    from ..benchmarks.verification import Reference, candidates
    from ..data.ownership import Owner
    from ..data.simulation import radar_scene
    from ..data.sources import expand
    from ..engine.bundle import Bundle

    bundle = Bundle.open(args.bundle)
    owner = Owner("verify")
    if args.json:
        owner.check(args.json)
    if samples := options.read_samples(args.dataset, args) if args.dataset else []:
        accuracy.unknown_classes(samples, bundle.manifest.classes)
        samples = accuracy.upright(samples) if bundle.manifest.upright else samples
    sources: list[Any] = [sample.image for sample in samples] or (expand([str(args.images)]) if args.images else [])
    about = f"{len(sources)} images" if sources else f"{_SIMULATED_SCENES} simulated scenes (--images gives real ones)"
    sources = sources or [radar_scene(seed=seed)[0] for seed in range(_SIMULATED_SCENES)]
    pairs = candidates(bundle, args.backend, args.precision)
    reference = Reference(bundle, sources, samples, options.given(args, *options.SAMPLING, *options.SCENES))
    print(about, f"{'':<17}{'backbone':>10}{'head':>10}{'changed %':>10}{'AP50':>10}", sep="\n")
    print(_row(reference.verdict, "the reference, and its changes by chance"), flush=True)
    verdicts = [reference.verdict]
    for pair in [] if reference.verdict.failure else pairs:
        verdicts.append(reference.check(*pair))
        print(_row(verdicts[-1], "ok, simulated on the CPU" if pair[0] == "simulator" else "ok"), flush=True)
    if args.json:
        owner.write_json(args.json, {"images": about, "results": list(map(_record, verdicts))})
    for verdict in (verdict for verdict in verdicts if verdict.failure):
        options.report(f"{verdict.backend} {verdict.precision}: {verdict.failure}")
    return int(any(verdict.failure for verdict in verdicts))
