"""The files of a package."""

import logging

import numpy as np

from ...engine.backends.onnxruntime import Session
from ...engine.bundle import Variant
from ...engine.graphs.editing import serialise
from ...engine.graphs.plan import PLUGIN
from . import clients
from .graph import CPU, INPUT, OUTPUT, Package, assemble

log = logging.getLogger(__name__)
TEST_INPUT, EXPECTED_OUTPUT = "test_input.bin", "expected_output.bin"
TRITON_VERSION = f"triton/{clients.TRITON_MODEL}/1"


def as_input(image: np.ndarray, package: Package) -> np.ndarray:
    """A batch of copies of an RGB image that fits the input, in its top left corner."""
    images = np.zeros(package.input_shape, np.float32)
    images[..., : image.shape[0], : image.shape[1]] = image.transpose(2, 0, 1) / np.float32(255)
    return images


def _self_test(variant: Variant, package: Package, image: np.ndarray) -> dict[str, bytes]:
    """The expected output is FP32's at every precision, so that a check against it shows what a lower one loses."""
    reference = Session(serialise(assemble(Variant(variant.bundle, "fp32"), package, CPU)))
    images = as_input(image, package)
    expected = reference({INPUT: images})[OUTPUT]
    if not (expected[..., 4] > 0).any():
        log.warning("the model finds nothing in the test input, so it tests little; name one of your images in --image")
    return {TEST_INPUT: images.astype("<f4").tobytes(), EXPECTED_OUTPUT: expected.astype("<f4").tobytes()}


def contents(variant: Variant, package: Package, pooling: str, test_image: np.ndarray) -> dict[str, bytes]:
    """Each file by its path in the package, apart from the native libraries."""
    model = serialise(assemble(variant, package, pooling))
    needs_tensorrt = pooling == PLUGIN or (pooling != CPU and variant.precision != "fp32")
    files = {
        clients.MODEL: model,
        clients.LABELS: clients.labels(package.settings.manifest.classes).encode(),
        f"triton/{clients.TRITON_MODEL}/config.pbtxt": clients.triton_config(package, needs_tensorrt).encode(),
        **_self_test(variant, package, test_image),
    }
    if not needs_tensorrt:
        files[f"{TRITON_VERSION}/{clients.MODEL}"] = model
    if pooling != CPU:
        files["nvinfer.txt"] = clients.nvinfer_config(package).encode()
    return files
