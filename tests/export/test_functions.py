"""Every body of the pooling function against the PyTorch operator."""

import numpy as np
import onnxruntime
import pytest
import torch
from diffdet.engine.backends.onnxruntime import Session
from diffdet.engine.backends.openvino import Compiled
from diffdet.engine.graphs.cpu import TABLE, for_cpu
from diffdet.engine.graphs.editing import load, serialise
from diffdet.engine.graphs.half import cast_to_half
from diffdet.engine.graphs.openvino import lower_head
from diffdet.engine.graphs.pooling import use_standard_operators
from diffdet.errors import installed
from diffdet.export.roi_align.functions import attach_bodies
from diffdet.export.tracing import trace
from diffdet.models.pooling import roi_align, table
from diffdet.models.spec import PoolSpec
from recordings import compile_for_4000_boxes
from support import random_boxes


@pytest.mark.parametrize(
    "spec", [PoolSpec((4, 8, 16), samples=0), PoolSpec((4, 8, 16), orientations=8)], ids=["adaptive", "riroialign"]
)
def test_portable_and_lowered_bodies(spec):
    def maps(height, width):
        return {f"p{i + 2}": torch.randn(2, height // s, width // s, 8) for i, s in enumerate(spec.strides)}

    inputs = {"boxes": (torch.ones(2, 3, 5), {0: "batch", 1: "boxes"})}
    for (name, example), stride in zip(maps(64, 96).items(), spec.strides, strict=True):
        inputs[name] = example, {0: "batch", 1: f"height/{stride}", 2: f"width/{stride}"}
    model = trace(lambda boxes, *levels: roi_align(levels, boxes, spec) + 1, inputs, ["pooled"])
    attach_bodies(model, 8)
    portable = model.SerializeToString()

    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 2, 150, extent=700)
    boxes[..., 2:4] = np.exp(rng.uniform(-1, 7.5, (2, 150, 2)))  # from specks to slivers longer than the image
    boxes[0, :3, :4] = [[50, 50, 0, 9], [320, 100, 111.9, 111.9], [-300, 9, 30, 30]]
    boxes[..., 4] *= bool(spec.samples)  # adaptive sampling is upright
    levels = maps(320, 640)
    wanted = roi_align(list(levels.values()), torch.tensor(boxes), spec) + 1
    feed = {"boxes": boxes, **{name: cells.numpy() for name, cells in levels.items()}}
    inlined, in_half = load(portable), load(portable)
    cast_to_half(in_half, levels)
    use_standard_operators(inlined)
    use_standard_operators(in_half)
    for graph in (portable, serialise(inlined)):
        np.testing.assert_allclose(onnxruntime.InferenceSession(graph).run(None, feed)[0], wanted, atol=3e-4)
    tensors = {**feed, TABLE: table(list(levels.values())).numpy()}
    if installed("openvino"):
        for piece in lower_head(portable, "fp32"):
            tensors |= (Session if piece.is_pooling else Compiled)(piece.graph)(tensors)
        np.testing.assert_allclose(tensors["pooled"], wanted, atol=3e-4)
    del model.functions[0]  # so only the CPU's form can answer
    on_cpu = Session(for_cpu({"head": model.SerializeToString()})["head"])
    for count in (1, 16, 150):
        got = on_cpu({**tensors, "boxes": boxes[:, :count].copy()})["pooled"]
        np.testing.assert_allclose(got, wanted[:, :count], atol=3e-4)
    assert compile_for_4000_boxes(in_half)
