"""Builds and times the head under trtexec, with the plugin library: python trtexec.py [BUNDLE] [TRTEXEC OPTION...]

On a Jetson, add /usr/src/tensorrt/bin to PATH.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from diffdet.engine.bundle import Bundle
from diffdet.engine.calibrated import Variant
from diffdet.engine.sampling import Shape
from diffdet.engine.tensorrt.lowering import input_shapes, lower
from diffdet.plugins.native import LIBRARY

options = sys.argv[1:]
bundle = Bundle.open(options.pop(0) if options and not options[0].startswith("-") else None)
variant = Variant(bundle, "fp16")
# Without the function bodies, the parser has to take the plugin for each pooling node.
head = lower(variant.graph("head"), "fp16", plugins=True, wide=variant.wide("head"))
shapes = input_shapes(head, Shape(batch=1, height=512, width=640, boxes=bundle.manifest.boxes))
sizes = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())

with tempfile.TemporaryDirectory() as folder:
    (graph := Path(folder, "head.onnx")).write_bytes(head.SerializeToString())
    command = ["trtexec", f"--onnx={graph}", "--stronglyTyped", f"--dynamicPlugins={LIBRARY}", f"--shapes={sizes}"]
    sys.exit(subprocess.run([*command, *options]).returncode)
