"""Measure AP50 on a labelled dataset."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from . import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET", help="a folder with images/ and labelTxt/")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options.add_model(parser)
    options.add_sampling(parser)


def run(args: Namespace) -> None:
    from ..benchmarks.accuracy import evaluate
    from ..data.files import check_writable, write_json
    from ..data.labels import read_dataset

    samples = read_dataset(args.dataset)
    if args.json:
        check_writable(args.json)
    with options.open_detector(args) as detector:
        settings = detector.settings(**options.sampling(args))
        accuracy = evaluate(detector, samples, **options.sampling(args))
    print(f"{len(samples)} images; {detector}; {settings}")
    print(accuracy)
    if args.json:
        used = {name: getattr(settings, name) for name in options.sampling(args)}
        context = {"dataset": str(args.dataset), "backend": detector.backend, "precision": detector.precision}
        write_json(
            args.json,
            {**context, **used, "rule": "area", "ap50": accuracy.ap50, "ap75": accuracy.ap75, **asdict(accuracy)},
        )
