"""Detect objects in images or folders of images."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import DiffdetError
from . import options

log = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help="an image or a folder")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write files here; otherwise print the detections")
    parser.add_argument("--format", nargs="+", choices=["json", "picture"], help="what --out gets (default: both)")
    options.add_model(parser)
    options.add_sampling(parser)
    parser.add_argument("--score", type=float, default=0.3, help="the lowest score kept (default: 0.3)")


def run(args: Namespace) -> int:
    from tqdm import tqdm

    from ..data.images import expand_sources
    from ..data.outputs import ResultFolder

    if args.format and not args.out:
        raise DiffdetError("--format chooses the files that --out gets; add --out DIR")
    paths = expand_sources(args.sources)
    folder = ResultFolder(args.out, paths, args.format or ["json", "picture"]) if args.out else None
    failures = objects = 0
    with options.open_detector(args) as detector:
        results = detector.stream(paths, score=args.score, **options.sampling(args))
        for path, (image, found) in zip(
            paths, tqdm(results, total=len(paths), disable=None if folder else True, leave=False), strict=True
        ):
            if isinstance(found, DiffdetError):
                options.report(found)
                failures += 1
                continue
            objects += len(found)
            if folder:
                folder.write(path, image, found)
            else:
                for name, score, box in zip(found.names, found.scores, found.boxes, strict=True):
                    print(path, name, f"{score:.3f}", *(f"{x:.1f}" for x in box[:4]), f"{box[4]:.4f}", sep="\t")
        if failures < len(paths):
            log.info("%d objects in %d images (%s)", objects, len(paths) - failures, detector)
    return 2 if failures else 0
