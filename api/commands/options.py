"""Options that several commands share."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..engine.detector import Detector


def report(error: Exception) -> None:
    print("diffdet: " + " ".join(str(error).splitlines()), file=sys.stderr)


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


positive = number(int, 1)


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, metavar="BUNDLE", help="default: the built-in model")
    parser.add_argument("--backend", choices=["tensorrt", "torch", "onnxruntime"], help="default: the best present")
    parser.add_argument("--precision", choices=["fp32", "fp16"], help="default: fp16 on a GPU, fp32 on a CPU")


def add_sampling(parser: ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, help="DDIM steps (default: the bundle's)")
    parser.add_argument("--boxes", type=int, help="noisy boxes per image (default: the bundle's)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the noise (default: 0)")
    parser.add_argument("--ensemble", choices=["all", "last"], default="all", help="steps pooled by NMS (default: all)")


def open_detector(args: Namespace) -> "Detector":
    from ..engine.detector import Detector

    return Detector(args.model, backend=args.backend, precision=args.precision)


def sampling(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("steps", "boxes", "seed", "ensemble")}
