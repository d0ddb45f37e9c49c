"""Builds and times the head under trtexec, with the plugin library: python trtexec.py [BUNDLE] [TRTEXEC OPTION...]

On a Jetson, add /usr/src/tensorrt/bin to PATH.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from diffdet.engine.backends.interface import Shape
from diffdet.engine.bundle import Bundle, BundleAtPrecision
from diffdet.engine.graphs.editing import serialise
from diffdet.engine.graphs.lowering import at_precision, input_shapes
from diffdet.engine.graphs.pooling import use_plugin
from diffdet.plugins.plugin import LIBRARY

options = sys.argv[1:]
path = None  # the built-in model
if options and not options[0].startswith("-"):
    path = options.pop(0)
bundle = Bundle.open(path)
variant = BundleAtPrecision(bundle, "fp16")
head = at_precision(variant.graphs(), "fp16", variant.fp32_tensors)["head"]
use_plugin(head)  # without the function bodies, the parser has to take the plugin for each pooling node
shapes = input_shapes(head, Shape(batch=1, height=512, width=640, boxes=bundle.manifest.boxes))
sizes = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())

with tempfile.TemporaryDirectory() as folder:
    graph = Path(folder, "head.onnx")
    graph.write_bytes(serialise(head))
    command = ["trtexec", f"--onnx={graph}", "--stronglyTyped", f"--dynamicPlugins={LIBRARY}", f"--shapes={sizes}"]
    sys.exit(subprocess.run([*command, *options]).returncode)
