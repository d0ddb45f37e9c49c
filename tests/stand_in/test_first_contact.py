"""Machines that cannot run TensorRT, captures that fail, and detectors that are never closed."""

import ctypes
import gc
import logging
import threading

import pytest
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.tensorrt import library, store
from diffdet.engine.bundle import Bundle
from diffdet.engine.cuda import driver
from stand_in import libraries, tensorrt_double
from support import assert_refused, assert_same

SCENE = radar_scene(128, 256)[0]
QUICK = {"steps": 2, "boxes": 30, "score": 0.05}
both_libraries = pytest.mark.parametrize("gpu", ["cuda-bindings", "pycuda"], indirect=True)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message, *values: messages.append(message % values))
    return messages


@pytest.fixture
def real_rtx(gpu, monkeypatch):
    """The installed TensorRT-RTX, which is only asked what it supports. PyTorch is hidden, as it would seek a GPU."""
    real = library.Library(pytest.importorskip("tensorrt_rtx"), rtx=True)
    monkeypatch.setattr(library, "library", lambda: real)
    monkeypatch.setattr("diffdet.engine.backends.selection._has_torch", lambda: False)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"driver": 12060}, r"built for CUDA 13, and the driver supports only CUDA 12.*diffdet\[tensorrt-rtx-cu12\]"),
        ({"capability": 90}, r"does not run on CPU stand-in, of compute capability 9\.0; use the back end torch"),
        ({"capability": 61}, r"compute capability 6\.1"),
    ],
)
def test_a_tensorrt_that_cannot_run_is_not_chosen_and_says_why(gpu, real_rtx, warnings, machine, cause):
    assert library.unavailable_reason() is None
    gpu.become(**machine)
    with pytest.raises(DiffdetError, match=cause) as refusal:
        Detector(backend="tensorrt")
    assert Detector().backend == "onnxruntime"
    assert warnings == [f"using the back end onnxruntime, since {refusal.value}"]


def test_build_refuses_a_gpu_that_it_could_not_serve(gpu, cli, monkeypatch):
    tensorrt_double.install(monkeypatch, rtx=True)
    gpu.become(capability=90)
    assert_refused(cli("build"), "compute capability 9.0")


@pytest.mark.parametrize(("version", "cause"), [(12060, "NVRTC is from CUDA 13.*cuda12"), (11080, "update it to 525")])
def test_an_old_driver_names_what_compiles_the_kernels_for_it(gpu, version, cause):
    gpu.become(driver=version)
    with pytest.raises(DiffdetError, match=cause):
        Detector(backend="tensorrt")


@pytest.mark.parametrize(("capability", "accepted"), [(75, False), (89, True)])
def test_engines_built_without_a_gpu_do_not_serve_turing(gpu, monkeypatch, capability, accepted):
    bundle = Bundle.open()
    gpu.become(capability=capability)
    wanted = store.EngineMetadata.for_this_machine(bundle, "fp16", store.Profile.of(bundle), None)
    monkeypatch.setattr(driver, "gpu_name", lambda: None)
    built_without_gpu = store.EngineMetadata.for_this_machine(bundle, "fp16", store.Profile.of(bundle), None)
    assert built_without_gpu.is_compatible(wanted) == accepted


def during_captures(monkeypatch, action):
    """Make every engine do this whenever it is being captured."""
    execute = tensorrt_double.ContextDouble.execute_async_v3

    def execute_after_action(context, stream):
        if libraries.driver().stand_in_is_capturing():
            action()
        return execute(context, stream)

    monkeypatch.setattr(tensorrt_double.ContextDouble, "execute_async_v3", execute_after_action)


@both_libraries
def test_a_failed_capture_says_why_and_the_frame_runs_uncaptured(gpu, reference, monkeypatch, warnings):
    during_captures(monkeypatch, lambda: libraries.driver().cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 8))
    detector, wanted = Detector(backend="tensorrt", precision="fp32"), reference(SCENE, **QUICK)
    for _ in range(2):
        assert_same(detector(SCENE, **QUICK), wanted)
    (warning,) = warnings
    assert "without CUDA graphs" in warning and "could not run the engine backbone" in warning
    assert_same(list(detector.steps(SCENE, **QUICK))[-1], wanted)
    assert "graph" not in gpu.take_calls()[-20:]


@both_libraries
def test_a_detector_that_is_collected_during_a_capture_does_not_break_it(gpu, monkeypatch, warnings):
    detector, empty = Detector(backend="tensorrt"), gpu.live_objects
    dropped = [Detector(backend="tensorrt")]
    dropped[0](SCENE, **QUICK)
    one_frame = gpu.live_objects - empty
    during_captures(monkeypatch, lambda: (dropped.clear(), gc.collect()))
    detector(SCENE, **QUICK)
    assert not warnings and not dropped and gpu.live_objects < empty + one_frame


@both_libraries
def test_a_detector_that_is_dropped_in_another_thread_frees_everything(gpu):
    empty, held = gpu.live_objects, [Detector(backend="tensorrt")]
    held.append(held[0].stream([SCENE] * 3, **QUICK))
    next(held[1])  # another frame is in flight
    assert gpu.live_objects > empty
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert gpu.live_objects == empty


@both_libraries
def test_closing_frees_everything_even_under_an_unfinished_run(gpu):
    empty = gpu.live_objects
    with Detector(backend="tensorrt") as detector:
        unfinished = detector.steps(SCENE, **QUICK)
        next(unfinished)
    assert gpu.live_objects == empty
    for use in (lambda: detector(SCENE), lambda: next(unfinished)):
        with pytest.raises(DiffdetError, match="closed"):
            use()


@both_libraries
def test_a_full_gpu_is_a_message_and_the_detector_goes_on(gpu):
    detector = Detector(backend="tensorrt")
    gpu.become(memory_mb=4)
    with pytest.raises(DiffdetError, match="no room"):
        detector(radar_scene(512, 512)[0], **QUICK)
    gpu.become(memory_mb=8192)
    assert len(detector(radar_scene(512, 512)[0], **QUICK))
