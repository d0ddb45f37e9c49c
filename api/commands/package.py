"""Write the whole detector as one ONNX file, for DeepStream, Triton and C++."""

import logging
import re
import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine import ENGINE_PRECISIONS
from ..errors import DiffdetError
from . import options

if TYPE_CHECKING:
    import numpy as np

log = logging.getLogger(__name__)


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX\N{MULTIPLICATION SIGN},*]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise ArgumentTypeError(f"must be the width and the height, as in 640x512, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--size", type=_size, required=True, metavar="WxH", help="of the input, which the model sees unscaled")
    options.add_sampling(parser)
    add("--score", type=float, help="the lowest score in the output (default: the bundle's)")
    add("--precision", type=str.lower, choices=ENGINE_PRECISIONS, default="fp32", help="default: fp32")
    add("--batch", type=int, default=1, help="default: 1")
    add("--max-detections", type=int, metavar="N", help="rows of the output (default: as many as boxes)")
    add("--image", type=Path, metavar="FILE", help="the test input (default: a simulated radar scene)")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--plugin", action="store_true", help="pool with diffdet's TensorRT plugin, and copy its library")
    only("--cpu", action="store_true", help="in the form that a CPU runs fastest, which is not for TensorRT")


def _test_image(path: Path | None, width: int, height: int) -> "np.ndarray":
    from ..data.images import read_image, resize
    from ..data.simulation import radar_scene
    from ..geometry.resize import Resize

    if path is None:
        return radar_scene(height, width)[0]
    image = read_image(path)
    factor = min(height / image.shape[0], width / image.shape[1])
    side = max(1, int(factor * max(image.shape[:2])))
    return resize(image, Resize(side, side))[:height, :width]


def _libraries(with_plugin: bool) -> list[Path]:
    """Those that installing built, and that this package has a use for."""
    from ..export.package.clients import PARSER_LIBRARY, REGISTERING_LIBRARY
    from ..plugins import plugin

    wanted = [plugin.LIBRARY.with_name(PARSER_LIBRARY)]
    if with_plugin:
        if not plugin.LIBRARY.exists():
            raise DiffdetError(
                "--plugin needs the plugin library, which was not built; install diffdet again with TENSORRT_ROOT set"
            )
        wanted += [plugin.LIBRARY, plugin.LIBRARY.with_name(REGISTERING_LIBRARY)]
    return [library for library in wanted if library.exists()]


def run(args: Namespace) -> None:
    from ..data.files import atomic_output
    from ..engine.bundle import Bundle, Variant
    from ..engine.graphs.plan import PLUGIN, STANDARD
    from ..engine.settings import Options, Settings
    from ..export.package.contents import TRITON_VERSION, contents
    from ..export.package.graph import CPU, INPUT, OUTPUT, Package

    bundle, (width, height) = Bundle.open(args.bundle), args.size
    chosen: Options = options.given(args, *options.SAMPLING, "score")  # type: ignore[assignment]
    settings = Settings.of(bundle.manifest, chosen)
    package = Package.of(settings, width, height, args.batch, args.max_detections)
    Bundle.check_free(args.out)
    libraries = [] if args.cpu else _libraries(args.plugin)
    pooling = PLUGIN if args.plugin else CPU if args.cpu else STANDARD
    files = contents(Variant(bundle, args.precision), package, pooling, _test_image(args.image, width, height))
    with atomic_output(args.out) as draft:
        (draft / TRITON_VERSION).mkdir(parents=True)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        for library in libraries:
            shutil.copy(library, draft)

    scaled = bundle.manifest.resize.scaled((height, width))
    if scaled != (height, width) and len(settings.tiling((height, width))) == 1:
        log.info("'diffdet detect' would scale such an image to %dx%d; that --size gives its results", *scaled[::-1])
    shapes = f"{INPUT} {package.input_shape} to {OUTPUT} {package.output_shape}"
    print(f"wrote {options.printable(args.out)}: {shapes}; {args.precision}, {package.settings}")
