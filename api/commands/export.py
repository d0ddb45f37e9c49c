"""Turn a checkpoint into a bundle of checked ONNX graphs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import require
from .options import number


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("--out", type=Path, required=True, metavar="BUNDLE", help="a new or empty folder")
    add("--size", type=number(int, 32, 4096), help="replace the size that images are scaled to fit")
    add("--half-weights", action="store_true", help="round the weights to FP16, which halves the bundle")


def run(args: Namespace) -> None:
    require("exporting", "export", "torch", "timm", "safetensors", "onnx", "onnxscript", "onnxsim")
    from ..export.bundling import export_checkpoint

    export_checkpoint(args.checkpoint, args.out, size=args.size, half_weights=args.half_weights)
    print(f"wrote {args.out}; its graphs agree with PyTorch")
