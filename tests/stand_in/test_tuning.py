"""The fused kernel is used only where it passes the probe and wins its timing."""

import logging

import pytest
from diffdet import Detector
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.tensorrt import builder
from diffdet.engine.cuda import tuning
from diffdet.engine.cuda.tuning import frame_milliseconds
from diffdet.engine.graphs.editing import add_weight, array_of
from diffdet.engine.graphs.fusing import fuse_filters
from diffdet.engine.graphs.pooling import pooling_nodes
from support import assert_same, edit_manifest

SCENE = radar_scene(128, 256)[0]


@pytest.fixture
def messages(monkeypatch):
    logged = []
    for level in ("info", "warning"):
        monkeypatch.setattr(logging.Logger, level, lambda _, message, *values: logged.append(message % values))
    return logged


def runs_fused(gpu, bundle, reference):
    with Detector(bundle, "tensorrt", "fp16") as detector:
        gpu.take_calls()
        assert_same(detector(SCENE), reference(SCENE), overlap=0.7, score=0.1)
        assert ("fused kernel" in str(detector)) == ("diffdet_filtered_roi_align" in gpu.take_calls())
        return "fused kernel" in str(detector)


@pytest.mark.parametrize(("milliseconds", "choice"), [(1.0, "using"), (3.0, "not using")])
def test_the_faster_frame_is_chosen_once_and_printed(gpu, reference, bundle_copy, messages, milliseconds, choice):
    gpu.milliseconds["fused"] = milliseconds
    assert runs_fused(gpu, bundle_copy, reference) == (choice == "using")
    assert f"{choice} the fused kernel: a frame takes {milliseconds:.2f} ms with it and 2.00 ms without" in messages
    gpu.milliseconds.clear()  # so that timing them again would raise
    assert runs_fused(gpu, bundle_copy, reference) == (choice == "using")


def test_it_can_be_switched_off(gpu, reference, bundle_copy, monkeypatch):
    assert runs_fused(gpu, bundle_copy, reference)
    monkeypatch.setenv("DIFFDET_FUSED", "0")
    assert not runs_fused(gpu, bundle_copy, reference)


def test_a_fused_kernel_that_fails_the_probe_is_left_out(gpu, reference, bundle_copy, messages, monkeypatch):
    def fuse_wrongly(head):
        fuse_filters(head)
        node = pooling_nodes(head)[-1]
        reversed_parameters = add_weight(head.graph, "wrong", array_of(node.inputs[-1])[::-1].copy())
        node.replace_input_with(len(node.inputs) - 1, reversed_parameters)
        return 1

    monkeypatch.setattr(builder, "fuse_filters", fuse_wrongly)
    assert not runs_fused(gpu, bundle_copy, reference)
    assert any(message.startswith("not using the fused kernel: the fp16 engine") for message in messages)


def test_both_frames_are_really_captured_and_timed(gpu, bundle_copy, messages, monkeypatch):
    monkeypatch.setattr(tuning, "frame_milliseconds", frame_milliseconds)
    monkeypatch.setattr(tuning, "_TIMED_FRAMES", 2)
    edit_manifest(bundle_copy, boxes=10, resize={"long_side": 256, "short_side": 256})
    gpu.take_calls()
    Detector(bundle_copy, "tensorrt", "fp16").close()
    calls = gpu.take_calls()
    assert (calls.count("capture"), calls.count("graph")) == (2, 4) and "a frame takes" in messages[-1]
