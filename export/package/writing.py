"""Writes a package: the model, its self-test, the clients' configurations and the native libraries."""

import logging
import shutil
from pathlib import Path

import numpy as np

from ...data.files import atomic_output
from ...data.images import read_image, resize
from ...data.simulation import radar_scene
from ...engine.backends.onnxruntime import Session
from ...engine.bundle import Bundle, BundleAtPrecision
from ...engine.graphs.editing import serialise
from ...engine.graphs.plan import PLUGIN, STANDARD
from ...engine.settings import Settings
from ...errors import DiffdetError
from ...geometry.resize import Resize
from ...plugins import plugin
from . import clients
from .graph import CPU, INPUT, OUTPUT, Package, assemble

log = logging.getLogger(__name__)
TEST_INPUT, EXPECTED_OUTPUT = "test_input.bin", "expected_output.bin"
_TRITON_VERSION_FOLDER = f"triton/{clients.TRITON_MODEL}/1"


def as_input(image: np.ndarray, package: Package) -> np.ndarray:
    """Return the package's input for an RGB image that fits it: copies of the image, padded at the right and below."""
    images = np.zeros(package.input_shape, np.float32)
    images[..., : image.shape[0], : image.shape[1]] = image.transpose(2, 0, 1) / np.float32(255)
    return images


def _test_image(path: Path | None, width: int, height: int) -> np.ndarray:
    """Return the image at `path`, scaled to fit the input, or a simulated scene if there is no path."""
    if path is None:
        return radar_scene(height, width)[0]
    image = read_image(path)
    factor = min(height / image.shape[0], width / image.shape[1])
    side = max(1, int(factor * max(image.shape[:2])))
    return resize(image, Resize(side, side))[:height, :width]


def _self_test(variant: BundleAtPrecision, package: Package, image: np.ndarray) -> dict[str, bytes]:
    """Return the files of the test input and its expected output.

    The expected output is always computed in FP32, so that a check against it shows what a lower precision loses.
    """
    reference = Session(serialise(assemble(BundleAtPrecision(variant.bundle, "fp32"), package, CPU)))
    images = as_input(image, package)
    expected = reference({INPUT: images})[OUTPUT]
    if not (expected[..., 4] > 0).any():
        log.warning(
            "the model detects nothing in the test input, so that tests little; give --image one of your images"
        )
    return {TEST_INPUT: images.astype("<f4").tobytes(), EXPECTED_OUTPUT: expected.astype("<f4").tobytes()}


def _files(variant: BundleAtPrecision, package: Package, pooling: str, test_image: np.ndarray) -> dict[str, bytes]:
    """Return the content of each file by its path in the package, apart from the native libraries."""
    model = serialise(assemble(variant, package, pooling))
    needs_tensorrt = pooling == PLUGIN or (pooling != CPU and variant.precision != "fp32")
    files = {
        clients.MODEL: model,
        clients.LABELS: clients.labels(package.settings.manifest.classes).encode(),
        f"triton/{clients.TRITON_MODEL}/config.pbtxt": clients.triton_config(package, needs_tensorrt).encode(),
        **_self_test(variant, package, test_image),
    }
    if not needs_tensorrt:
        files[f"{_TRITON_VERSION_FOLDER}/{clients.MODEL}"] = model
    if pooling != CPU:
        files["nvinfer.txt"] = clients.nvinfer_config(package).encode()
    return files


def _libraries(pooling: str) -> list[Path]:
    """Return the native libraries that this package uses and that were built when diffdet was installed."""
    if pooling == CPU:
        return []
    wanted = [plugin.LIBRARY.with_name(clients.PARSER_LIBRARY)]
    if pooling == PLUGIN:
        if not plugin.LIBRARY.exists():
            raise DiffdetError(
                "--plugin needs the plugin library, which was not built; install diffdet again with TENSORRT_ROOT set"
            )
        wanted += [plugin.LIBRARY, plugin.LIBRARY.with_name(clients.REGISTERING_LIBRARY)]
    return [library for library in wanted if library.exists()]


def _note_scaling(bundle: Bundle, package: Package) -> None:
    """Tell the user if the detector would scale an image of the input's size, since a package never does."""
    shape = (package.height, package.width)
    height, width = bundle.manifest.resize.scaled(shape)
    is_one_tile = len(Settings.of(bundle.manifest, {}).tiling(shape)) == 1
    if is_one_tile and (height, width) != shape:
        log.info("'diffdet detect' would scale such an image to %dx%d; that --size gives its results", width, height)


def write_package(
    variant: BundleAtPrecision, package: Package, out: Path, pooling: str = STANDARD, test_image: Path | None = None
) -> None:
    """Write a package, either completely or not at all.

    Args:
        variant: the bundle, at the precision to package.
        package: the settings and shapes to fix in the model.
        out: a new or empty folder.
        pooling: STANDARD, PLUGIN or CPU, as for `assemble`.
        test_image: the image for the self-test; by default a simulated radar scene.

    Raises:
        DiffdetError: `out` is in use, the image cannot be read, or this precision or pooling is not available.
    """
    Bundle.check_free(out)
    libraries = _libraries(pooling)
    files = _files(variant, package, pooling, _test_image(test_image, package.width, package.height))
    with atomic_output(out) as draft:
        (draft / _TRITON_VERSION_FOLDER).mkdir(parents=True)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        for library in libraries:
            shutil.copy(library, draft)
    _note_scaling(variant.bundle, package)
