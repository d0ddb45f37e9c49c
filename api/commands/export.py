"""Turn a checkpoint into a bundle of checked ONNX graphs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import require
from .options import number


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a .pth or .safetensors file, or a training run's folder")
    add("--out", type=Path, required=True, metavar="BUNDLE", help="where to write the bundle: a new or empty folder")
    add(
        "--config",
        type=Path,
        metavar="FILE",
        help="the checkpoint's training configuration: detectron2's YAML file, or mmengine's resolved .py file",
    )
    add(
        "--classes",
        type=Path,
        metavar="FILE",
        help="the class names: a text file with one on each line, or a COCO or LVIS annotation file",
    )
    add(
        "--size",
        type=number(int, 32, 4096),
        metavar="PIXELS",
        help="the limit for an image's long side; the short side's changes in proportion (default: the checkpoint's)",
    )
    add("--half-weights", action="store_true", help="round the weights to FP16, which halves the bundle")


def run(args: Namespace) -> None:
    require("exporting", "export")
    from ..data.labels.names import read_class_names
    from ..export.bundling import export_checkpoint

    classes = read_class_names(args.classes) if args.classes else None
    export_checkpoint(
        args.checkpoint, args.out, config=args.config, size=args.size, classes=classes, half_weights=args.half_weights
    )
    print(f"wrote {args.out}; its graphs agree with PyTorch")
