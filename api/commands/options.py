"""Options that several commands share."""

import math
import re
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..data import ENCODINGS
from ..engine import BACKENDS, ENSEMBLES, PRECISIONS

if TYPE_CHECKING:
    from argparse import _ArgumentGroup

    from ..data.labels import Sample
    from ..engine.detector import Detector

_Value = TypeVar("_Value")
_Number = TypeVar("_Number", int, float)

DATASET = "a labelled dataset: a folder, or a YOLO YAML, COCO JSON or CVAT XML file"
# The options that each `add_` function declares, by the names that `Detector` takes. See `given`.
SAMPLING = ("steps", "boxes", "seed", "ensemble")
READING = ("bands", "levels", "encoding")
SCENES = ("tile", "overlap", *READING)
TUNING = ("nms", "scale")
_BUNDLE = "a folder made by 'diffdet export' (default: the built-in model)"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: object) -> str:
    """Return `text` with escapes for tabs, line ends, control codes, and the bytes of a name that is not UTF-8."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1].replace("udc", "x"), str(text))


def print_error(error: object) -> None:
    print("diffdet: " + printable(" ".join(str(error).splitlines())), file=sys.stderr)


def number(kind: type[_Number], low: float, high: float = math.inf) -> Callable[[str], _Number]:
    """Return an option type that takes a finite int or float from `low` to `high`."""

    def parse(text: str) -> _Number:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            bound = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ArgumentTypeError(f"must be {bound}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its messages
    return parse


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    """Return an option type that takes one of `choices`, in any letter case."""

    def choice(text: str) -> str:
        if text.lower() not in choices:
            raise ArgumentTypeError(f"choose from {', '.join(choices)}, not {text!r}")
        return text.lower()

    return choice


def several(parse: Callable[[str], _Value]) -> Callable[[str], list[_Value]]:
    """Return an option type that takes values with commas between them."""

    def parse_all(text: str) -> list[_Value]:
        return [parse(part.strip()) for part in text.rstrip(", ").split(",")]

    parse_all.__name__ = f"comma-separated {parse.__name__}"
    return parse_all


positive = number(int, 1)


def add_bundle(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", type=Path, metavar="BUNDLE", help=_BUNDLE)


class _OneModel(Action):
    """Refuses a second --model, where argparse would keep the last one silently."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: object, option: str | None = None) -> None:
        if args.model is not None:
            parser.error("--model was given twice, but this command runs one model ('diffdet report' takes several)")
        args.model = value


def add_backend(parser: "ArgumentParser | _ArgumentGroup") -> None:
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        metavar="NAME",
        help=f"what runs the model: {', '.join(BACKENDS)} (default: the best that can run here)",
    )


def add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", type=Path, action=_OneModel, metavar="BUNDLE", help=_BUNDLE)
    add_backend(group)
    group.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        metavar="NAME",
        help=f"{', '.join(PRECISIONS)} (default: the model's saved one, or else fp16 on a GPU and fp32 on a CPU)",
    )


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--steps", type=int, metavar="N", help="the number of denoising steps (default: the model's)")
    add("--boxes", type=int, metavar="N", help="the number of noisy boxes for an image or tile (default: the model's)")
    add("--seed", type=int, default=0, metavar="N", help="the seed of the noise (default: 0)")
    add(
        "--ensemble",
        type=str.lower,
        choices=ENSEMBLES,
        help="whether NMS gets the boxes of all steps or of the last one (default: the model's)",
    )


def add_scenes(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("large scenes, and images with many bands or more than 8 bits").add_argument
    add(
        "--tile",
        type=int,
        metavar="PIXELS",
        help="the side of a tile, or 0 for no tiles (default: the model's, for a large image)",
    )
    add("--overlap", type=int, metavar="PIXELS", help="the least overlap of tiles (default: 200 for a tile of 1024)")
    add("--bands", type=several(int), metavar="R,G,B", help="the one or three bands to read, counted from 1")
    add(
        "--levels",
        type=several(float),
        metavar="LOW,HIGH",
        help="the pixel values that become 0 and 255 (default: measured from the image)",
    )
    add(
        "--encoding",
        type=str.lower,
        choices=ENCODINGS,
        help="the scale of the pixel values (default: recognised from the image)",
    )


def add_tuning(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("fitting the model to other imagery").add_argument
    add(
        "--nms",
        type=float,
        metavar="IOU",
        help="the IoU above which a detection suppresses a weaker one (default: the model's)",
    )
    add(
        "--scale",
        type=float,
        metavar="FACTOR",
        help="resample the image by this, such as 4 for pixels 4 times coarser than the model was trained on",
    )


def add_dataset(parser: ArgumentParser) -> None:
    """Declare the options that go with a dataset's path."""
    add = parser.add_argument
    add("--split", metavar="NAME", help="the dataset's split to read (default: train for training, else val or test)")
    add("--images", type=Path, metavar="DIR", help="the folder of the images, if they are not beside the labels")


def read_samples(path: Path, args: Namespace, default_split: str = "val") -> "list[Sample]":
    """Read a dataset with the options of `add_dataset`."""
    from ..data.labels.dataset import SPLITS, read_dataset

    splits = [args.split] if args.split else SPLITS[default_split]
    return read_dataset(path, splits, args.images, strict=bool(args.split))


def open_detector(args: Namespace) -> "Detector":
    """Open the detector that the options of `add_model` name."""
    from ..engine.detector import Detector

    return Detector(args.model, backend=args.backend, precision=args.precision)


def given(args: Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that have a value, as keywords for the library."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
