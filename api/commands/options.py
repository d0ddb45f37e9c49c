"""Options that several commands share."""

import math
import re
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data import ENCODINGS
from ..engine import BACKENDS, ENSEMBLES, PRECISIONS

if TYPE_CHECKING:
    from ..data.labels import Sample
    from ..engine.detector import Detector

DATASET = "a folder, or a YOLO YAML, COCO JSON or CVAT XML file"
SAMPLING = ("steps", "boxes", "seed", "ensemble")
READING = ("bands", "levels", "encoding")
SCENES = ("tile", "overlap", *READING)
TUNING = ("nms", "scale")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: object) -> str:
    """With escapes for tabs, line ends, a terminal's control codes, and the bytes of a name that is not UTF-8."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1].replace("udc", "x"), str(text))


def print_error(error: object) -> None:
    print("diffdet: " + printable(" ".join(str(error).splitlines())), file=sys.stderr)


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An option type: a finite `kind` from `low` to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            bound = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ArgumentTypeError(f"must be {bound}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its messages
    return parse


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if text.lower() not in choices:
            raise ArgumentTypeError(f"choose from {', '.join(choices)}, not {text!r}")
        return text.lower()

    return choice


def several(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """An option type: values with commas between them."""

    def parse_all(text: str) -> list[Any]:
        return [parse(part.strip()) for part in text.rstrip(", ").split(",")]

    parse_all.__name__ = f"comma-separated {parse.__name__}"
    return parse_all


positive = number(int, 1)


def add_bundle(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", type=Path, metavar="BUNDLE", help="default: the built-in model")


class _OneModel(Action):
    """Refuses a second --model, where argparse would keep the last one in silence."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: object, option: str | None = None) -> None:
        if args.model is not None:
            parser.error("--model was given twice, but this command runs one model ('diffdet report' takes several)")
        args.model = value


def add_backend(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="default: the best present")


def add_model(parser: ArgumentParser, precision: bool = True) -> None:
    parser.add_argument("--model", type=Path, action=_OneModel, metavar="BUNDLE", help="default: the built-in model")
    add_backend(parser)
    if precision:
        parser.add_argument("--precision", choices=PRECISIONS, help="default: fp16 on a GPU, fp32 on a CPU")


def add_sampling(parser: ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, help="DDIM steps (default: the bundle's)")
    parser.add_argument("--boxes", type=int, help="noisy boxes per image or tile (default: the bundle's)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the noise (default: 0)")
    parser.add_argument("--ensemble", choices=ENSEMBLES, help="steps pooled by NMS (default: the bundle's, or all)")


def add_scenes(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("scenes and deep images").add_argument
    add("--tile", type=int, help="the side of a tile, or 0 for none (default: the model's own, for large images)")
    add("--overlap", type=int, help="the least overlap of tiles (default: 200 in 1024)")
    add("--bands", type=several(int), metavar="R,G,B", help="one band or three, counted from 1")
    add(
        "--levels", type=several(float), metavar="LOW,HIGH", help="the values that become 0 and 255 (default: measured)"
    )
    add("--encoding", type=str.lower, choices=ENCODINGS, help="what deep samples stand for (default: recognised)")


def add_tuning(parser: ArgumentParser) -> None:
    """The options that fit a trained model to other imagery."""
    add = parser.add_argument
    add(
        "--nms",
        type=float,
        metavar="IOU",
        help="the overlap above which a box suppresses another (default: the bundle's)",
    )
    add(
        "--scale",
        type=float,
        metavar="FACTOR",
        help="resample by this: 4 for pixels 4 times coarser than the model knows",
    )


def add_dataset(parser: ArgumentParser) -> None:
    """The options that go with a dataset's path."""
    parser.add_argument("--split", help="of a dataset that has splits (default: train to train, otherwise val or test)")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the images, if they are not beside the labels")


def read_samples(path: Path, args: Namespace, usual: str = "val") -> "list[Sample]":
    from ..data.labels.dataset import SPLITS, read_dataset

    return read_dataset(path, [args.split] if args.split else SPLITS[usual], args.images, strict=bool(args.split))


def open_detector(args: Namespace) -> "Detector":
    from ..engine.detector import Detector

    return Detector(args.model, backend=args.backend, precision=args.precision)


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
