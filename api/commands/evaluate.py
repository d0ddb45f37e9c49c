"""Measure a model's AP on a labelled dataset, or that of any detector's result files."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DiffdetError
from . import options

if TYPE_CHECKING:
    from ..benchmarks.evaluation.summary import Predictions
    from ..benchmarks.provenance import Provenance
    from ..data.labels import Sample

_PAGE, _FIGURES = "eval.html", "eval.json"
_MODEL_OPTIONS = ("model", "backend", "precision", "steps", "boxes", "ensemble", "tile", "overlap", *options.TUNING)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", type=Path, metavar="DATASET", help=options.DATASET)
    options.add_dataset(parser)
    add(
        "--results",
        type=Path,
        metavar="PATH",
        help="score these files, and run no model: DOTA's Task1 folder, COCO JSON, YOLO text, or detect's --out",
    )
    add(
        "--class-map",
        action="append",
        default=[],
        metavar="OLD=NEW,...",
        help="rename the detector's classes, as in 0=ship,van=car; OLD= drops one; or a file that lists its names",
    )
    add("--classes", type=options.several(str), metavar="A,B", help="score only these of the dataset's classes")
    add(
        "--score",
        type=options.number(float, 0, 1),
        help="count and show mistakes at this threshold (default: count at the bundle's, show at the best F1's)",
    )
    add("--out", type=Path, metavar="DIR", help="write a page with curves, a confusion matrix and the worst images")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--save-default", action="store_true", help="store the score of the best F1 in the bundle")
    options.add_model(parser)
    options.add_sampling(parser)
    options.add_tuning(parser)
    options.add_scenes(parser)


def _check_options(args: Namespace) -> None:
    from ..engine.bundle import Bundle

    unused = list(options.given(args, *_MODEL_OPTIONS)) if args.results else []
    if unused:
        raise DiffdetError(f"--results runs no model, so --{unused[0]} would have no effect; give one of the two")
    if args.save_default:
        if args.results:
            raise DiffdetError("--save-default stores a score in a model's bundle; give --model, not --results")
        bundle = Bundle.open(args.model)
        if not bundle.writable:
            raise DiffdetError(f"{bundle.path} cannot be changed; copy that folder, and give the copy as --model")


def _predict(args: Namespace, samples: "list[Sample]") -> "tuple[Predictions, Provenance]":
    from ..benchmarks.evaluation.summary import Predictions
    from ..benchmarks.provenance import Provenance
    from ..data.labels import choose_classes
    from ..data.result_files import Renaming, parse_class_map

    class_map = parse_class_map(args.class_map)
    classes = choose_classes(samples, args.classes) if args.classes else None
    if args.results:
        return Predictions.from_files(args.results, samples, class_map, classes), Provenance.record(args.command_line)
    chosen = options.given(args, *options.SAMPLING, *options.TUNING, *options.SCENES)
    with options.open_detector(args) as detector:
        predictions = Predictions.from_model(detector, samples, Renaming(detector.classes, class_map, classes), chosen)
        return predictions, Provenance.record(args.command_line, detector.bundle, detector.backend)


def run(args: Namespace) -> None:
    from ..benchmarks.evaluation.summary import Evaluation
    from ..data.levels import ReadOptions
    from ..data.ownership import OwnedFiles
    from ..engine.bundle import Bundle

    _check_options(args)
    samples = options.read_samples(args.dataset, args)
    owner = OwnedFiles("eval")
    if args.json:
        owner.check(args.json)
    if args.out:
        owner.check(args.out / _PAGE, args.out / _FIGURES)

    predictions, provenance = _predict(args, samples)
    evaluation = Evaluation(samples, predictions, args.score)
    print(*map(options.printable, str(evaluation).split("\n")), sep="\n", flush=True)
    content = {"dataset": str(args.dataset), **evaluation.to_json(), "provenance": provenance.to_json()}
    if args.out:
        from ..benchmarks.evaluation import page
        from ..benchmarks.evaluation.mistakes import Mistakes

        mistakes = Mistakes(evaluation.samples, predictions.results, evaluation.shown_score)
        content["mistakes"] = mistakes.to_json()
        read_options = ReadOptions(args.bands and tuple(args.bands), args.levels and tuple(args.levels), args.encoding)
        owner.write_bytes(
            args.out / _PAGE, page.render(evaluation, mistakes, str(args.dataset), provenance, read_options)
        )
        owner.write_json(args.out / _FIGURES, content)
        print(f"See {args.out / _PAGE}")
    if args.json:
        owner.write_json(args.json, content)
    if args.save_default:
        if evaluation.best is None:
            raise DiffdetError("no object was found at any score, so the bundle's default score stays as it is")
        bundle = Bundle.open(args.model)
        replace(bundle.manifest, score=evaluation.best.score).write(bundle.path)
        print(f"The default score of {bundle.path} is now {evaluation.best.score:g}; it was {bundle.manifest.score:g}")
