"""Measure the AP of a model, or of any detector's result files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DiffdetError
from . import options

if TYPE_CHECKING:
    from ..benchmarks.evaluation.summary import Predictions
    from ..data.labels import Sample

_MODEL_OPTIONS = ("model", "backend", "precision", "steps", "boxes", "ensemble", "tile", "overlap", *options.TUNING)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", type=Path, metavar="DATASET", help=options.DATASET)
    options.add_dataset(parser)
    add(
        "--results",
        type=Path,
        metavar="PATH",
        help="score result files instead of running a model: DOTA's Task1 folder, COCO JSON, YOLO text files, or the "
        "--out folder of 'diffdet detect'",
    )
    add(
        "--class-map",
        action="append",
        default=[],
        metavar="OLD=NEW,...",
        help="rename the detector's classes, as in 0=ship,van=car, or drop one, as in person=; it also takes a file "
        "that lists the names of the class numbers",
    )
    add("--classes", type=options.several(str), metavar="A,B", help="score only these of the dataset's classes")
    add(
        "--score",
        type=options.number(float, 0, 1),
        help="the threshold at which mistakes are counted and shown (default: counted at the model's threshold, and "
        "shown at the one with the best F1)",
    )
    add("--out", type=Path, metavar="DIR", help="write a page with curves, a confusion matrix and the worst images")
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    add("--save-default", action="store_true", help="make the threshold with the best F1 the model's default")
    options.add_model(parser)
    options.add_sampling(parser)
    options.add_tuning(parser)
    options.add_scenes(parser)


def _check_options(args: Namespace) -> None:
    if not args.results:
        return
    unused = list(options.given(args, *_MODEL_OPTIONS))
    if unused:
        raise DiffdetError(f"--results runs no model, so --{unused[0]} would have no effect; give one of the two")
    if args.save_default:
        raise DiffdetError("--save-default stores a score in a model's bundle; give --model, not --results")


def _predict(args: Namespace, samples: "list[Sample]") -> "Predictions":
    from ..benchmarks.evaluation.summary import Predictions
    from ..data.labels import choose_classes
    from ..data.result_files import Renaming, parse_class_map

    class_map = parse_class_map(args.class_map)
    classes = choose_classes(samples, args.classes) if args.classes else None
    if args.results:
        return Predictions.from_files(args.results, samples, class_map, classes, args.command_line)
    keywords = options.given(args, *options.SAMPLING, *options.TUNING, *options.SCENES)
    with options.open_detector(args) as detector:
        renaming = Renaming(detector.classes, class_map, classes)
        return Predictions.from_model(detector, samples, renaming, keywords, args.command_line)


def run(args: Namespace) -> None:
    from ..benchmarks import defaults
    from ..benchmarks.evaluation.files import PAGE, EvaluationFiles
    from ..benchmarks.evaluation.summary import Evaluation
    from ..data.levels import ReadOptions

    _check_options(args)
    if args.save_default:
        defaults.check_writable(args.model)
    read_options = ReadOptions(args.bands, args.levels, args.encoding)
    samples = options.read_samples(args.dataset, args)
    files = EvaluationFiles(args.out, args.json)
    files.check()

    evaluation = Evaluation(samples, _predict(args, samples), args.score)
    print(*map(options.printable, str(evaluation).split("\n")), sep="\n", flush=True)
    files.write(evaluation, str(args.dataset), read_options)
    if args.out:
        print(f"See {args.out / PAGE}")
    if args.save_default:
        if evaluation.best is None:
            raise DiffdetError("no object was found at any score, so the bundle's default score stays as it is")
        previous = defaults.save_score(args.model, evaluation.best.score)
        print(f"The default score of {args.model} is now {evaluation.best.score:g}; it was {previous:g}")
