"""The other backbones against their recordings, in PyTorch and from the ONNX graph."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from diffdet.engine.graphs import editing
from diffdet.engine.graphs.half import cast_to_half
from diffdet.engine.graphs.lowering import lower_backbone
from diffdet.export.graphs import export_backbone
from diffdet.models.backbones.steerable import _e2cnn_basis
from diffdet.models.backbones.swin import Swin
from diffdet.models.families import build_model
from diffdet.models.inference import fold_norms
from diffdet.models.spec import BASELINE, DIFFUSIONDET, FIVE_LEVELS, PUBLISHED
from diffdet.models.upstream import container, tensors
from recordings import assert_map, canvas_of, compile_for_4000_boxes


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def load(name, shared, make_checkpoint):
    spec = replace(PUBLISHED[DIFFUSIONDET if name == "swin_b" else BASELINE], backbone=name, pool=FIVE_LEVELS, stages=2)
    model = build_model(replace(spec, classes=("a",))).eval()
    weights, _ = container.load(make_checkpoint(f"backbone_{name}"))
    assert tensors.recognise_backbone(weights) == name
    tensors.load_into(model.pyramid, spec, weights, "pyramid.")
    return model, np.load(shared / "parity" / f"backbone_{name}" / "expected.npz")


@pytest.mark.parametrize("name", ["pkinet_t", "swin_b", "lsknet_t", "reresnet50"])
def test_maps_in_pytorch_and_onnx_and_compiled_by_tensorrt(name, shared, make_checkpoint):
    model, recording = load(name, shared, make_checkpoint)
    image, size = canvas_of(recording)
    inputs = torch.tensor(image), torch.tensor(size)
    for level, stage in enumerate(model.pyramid.body(model.pyramid.normalise(*inputs)), 2):
        assert_map(recording, f"c{level}", stage[0].numpy())
    in_torch = model.encode(*inputs)
    fold_norms(model)
    graph = export_backbone(model)
    session = onnxruntime.InferenceSession(graph)
    in_onnx = session.run(None, {"image": image, "size": size})
    for (level, torch_maps), exported in zip(in_torch.items(), in_onnx, strict=True):
        for maps in (torch_maps.numpy(), exported):
            assert_map(recording, level, maps[0].transpose(2, 0, 1))
    for shape in ((1, 32, 32), (3, 224, 64)):  # one cell at the top; sides that fill Swin's windows exactly
        image, size = torch.randint(256, (*shape, 3), dtype=torch.uint8), torch.full((shape[0], 2), 300.0)
        (exported,) = session.run(["p2"], {"image": image.numpy(), "size": size.numpy()})
        np.testing.assert_allclose(exported, model.encode(image, size)["p2"], atol=1e-3)
    in_half = editing.load(graph)
    cast_to_half(in_half, model.levels)
    assert len(compile_for_4000_boxes(lower_backbone(in_half))) > len(graph) / 3


def test_the_basis_expansion_and_e2cnns_basis(shared, make_checkpoint):
    model, recording = load("reresnet50", shared, make_checkpoint)
    body, neck = model.pyramid.body, model.pyramid.output[0]
    convs = {
        "backbone.conv1": body.conv1,
        "backbone.layer2.0.conv1": body.layer2[0].conv1,
        "neck.fpn_convs.0.conv": neck,
    }
    for name, conv in convs.items():
        np.testing.assert_allclose(conv.expand()[0][:16, :16], recording[f"filter_{name}"], atol=1e-6)
        torch.testing.assert_close(_e2cnn_basis(conv.filter_shape[2], conv.basis.shape[2]), conv.basis)
    np.testing.assert_allclose(neck.expand()[1], recording["bias_neck.fpn_convs.0.conv"], atol=1e-6)


def test_swin_takes_timms_weights_and_then_agrees_with_it_where_no_padding_is_needed():
    reference, ours = timm.create_model("swin_base_patch4_window7_224").eval(), Swin(2).eval()
    ours.load_classifier(reference.state_dict())
    pixels = torch.randn(1, 3, 224, 224)
    wanted = ours.norms[1](reference.layers[:2](reference.patch_embed(pixels))).permute(0, 3, 1, 2)
    torch.testing.assert_close(ours(pixels)[1], wanted, atol=1e-4, rtol=1e-4)
