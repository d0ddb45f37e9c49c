"""Measure AP50, AP75 and mAP on a labelled dataset."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from . import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET", help=options.DATASET)
    options.add_dataset(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options.add_model(parser)
    options.add_sampling(parser)
    options.add_tuning(parser)
    options.add_scenes(parser)


def run(args: Namespace) -> None:
    from ..benchmarks import accuracy
    from ..data.ownership import Owner
    from ..geometry.average_precision import RULES

    samples = options.read_samples(args.dataset, args)
    owner = Owner("eval")
    if args.json:
        owner.check(args.json)
    chosen = options.given(args, *options.SAMPLING, *options.TUNING, *options.SCENES)
    with options.open_detector(args) as detector:
        settings, unknown = detector.settings(**chosen), accuracy.unknown_classes(samples, detector.classes)
        samples = accuracy.upright(samples) if settings.manifest.upright else samples
        results = list(accuracy.detect_all(detector, [sample.image for sample in samples], **chosen))
    scorer = accuracy.judge_all(samples, results)
    area, eleven = (scorer.result(rule) for rule in RULES)
    counts = scorer.counts(settings.score)
    print(f"{len(samples)} images; {detector}; {settings}")
    print(accuracy.table([area, eleven], [f"{rule} rule" for rule in RULES]))
    print(counts)
    figures: dict[str, Any] = {**area.to_json(), "11-point": eleven.to_json(), "unknown": unknown}
    figures["counts"] = counts.to_json()
    if settings.manifest.upright:
        from ..benchmarks.coco import coco_figures

        figures["coco"] = coco_figures(samples, results)
        print("COCO protocol: " + ", ".join(f"{name} {x:.2f}" for name, x in figures["coco"].items() if x is not None))
    if unknown:
        print("not scored, as the model lacks them: " + ", ".join(f"{name} ({n})" for name, n in unknown.items()))
    if args.json:
        used = {name: getattr(settings, name) for name in options.SAMPLING}
        used.update(nms=settings.manifest.nms, scale=settings.scale)
        context = {"dataset": str(args.dataset), "backend": detector.backend, "precision": detector.precision}
        owner.write_json(args.json, {**context, "images": len(samples), **used, **figures})
