"""Writes the configuration and labels with which DeepStream and Triton run a package."""

from collections.abc import Sequence

from .graph import INPUT, OUTPUT, Package

MODEL, ENGINE, LABELS = "model.onnx", "model.engine", "labels.txt"
TRITON_MODEL = "diffdet"
PARSER_LIBRARY, REGISTERING_LIBRARY = "libdiffdet_deepstream.so", "libdiffdet_register.so"
"""CMake builds both. Loading either registers the TensorRT plugin, if its library lies beside them."""


def labels(classes: Sequence[str]) -> str:
    """Return the text of labels.txt, with one class name on each line."""
    lines = []
    for number, name in enumerate(classes):
        # DeepStream would cut a name at a semicolon, and skip an empty line.
        cleaned = " ".join(name.replace(";", ",").split())
        lines.append(f"{cleaned or number}\n")
    return "".join(lines)


def triton_config(package: Package, needs_tensorrt: bool) -> str:
    """Return the text of Triton's config.pbtxt."""
    return f"""\
name: "{TRITON_MODEL}"
platform: "{"tensorrt_plan" if needs_tensorrt else "onnxruntime_onnx"}"
# The batch is fixed in the model, so it is part of each shape.
max_batch_size: 0
input {{
  name: "{INPUT}"
  data_type: TYPE_FP32
  dims: {list(package.input_shape)}
}}
output {{
  name: "{OUTPUT}"
  data_type: TYPE_FP32
  dims: {list(package.output_shape)}
}}
"""


def nvinfer_config(package: Package) -> str:
    """Return the text of the configuration of DeepStream's nvinfer element."""
    return f"""\
[property]
gie-unique-id=1
onnx-file={MODEL}
model-engine-file={ENGINE}
labelfile-path={LABELS}
batch-size={package.batch}
# The graph sets each layer's precision. Another mode would let TensorRT put coordinates in FP16.
network-mode=0
strongly-typed=1
# RGB from 0 to 1, scaled bilinearly and in proportion
model-color-format=0
net-scale-factor={1 / 255}
scaling-filter=1
maintain-aspect-ratio=1
# A detector that has done its own NMS
network-type=0
cluster-mode=4
num-detected-classes={len(package.settings.manifest.classes)}
custom-lib-path={PARSER_LIBRARY}
parse-bbox-func-name=NvDsInferParseDiffdet

[class-attrs-all]
pre-cluster-threshold={package.settings.score:g}
"""
