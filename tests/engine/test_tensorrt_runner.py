"""The TensorRT runner's bindings, buffers and loop, against doubles. No GPU runs here."""

import importlib
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import doubles
import numpy as np
import pytest
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine import frames, gpu
from diffdet.engine.bundle import Bundle
from diffdet.engine.tensorrt import builder, store
from diffdet.engine.tensorrt.library import Library
from diffdet.plugins import native
from support import assert_same, needs

SCENES = [radar_scene(128, 256, seed)[0] for seed in range(3)]


@pytest.fixture(scope="module")
def reference():
    return Detector(backend="onnxruntime")


@pytest.fixture
def double(monkeypatch):
    real_driver = pytest.importorskip("cuda.bindings.driver")
    double = doubles.GpuDouble()
    pycuda = SimpleNamespace(driver=double.pycuda())
    monkeypatch.setitem(sys.modules, "pycuda", pycuda)
    monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda.driver)
    device, runner = (importlib.import_module(f"diffdet.engine.tensorrt.{name}") for name in ("device", "runner"))
    monkeypatch.setattr(device, "cuda", pycuda.driver)
    monkeypatch.setattr(device, "driver", double.driver(real_driver))
    double.library = Library(doubles.tensorrt_double(double), rtx=False)
    for module in (builder, runner, store):
        monkeypatch.setattr(module, "library", lambda: double.library)
    monkeypatch.setattr(native, "tensorrt_major", lambda: 0)
    monkeypatch.setattr(builder, "compile_graph", doubles.compile_graph_double)
    monkeypatch.setattr(gpu, "gpu_name", lambda: "GPU double")
    run = native.Kernel.run
    monkeypatch.setattr(native.Kernel, "run", lambda self, _: double.enqueue(self.function, lambda: run(self, None)))
    yield double
    for name in ("device", "runner"):  # they were imported against the double
        del sys.modules[f"diffdet.engine.tensorrt.{name}"]


def open_detector(bundle=None, precision="fp32"):
    return Detector(bundle, backend="tensorrt", precision=precision)


def test_the_doubles_offer_only_what_the_real_api_has(double):
    needs(importlib.util.find_spec("tensorrt_rtx"), "TensorRT-RTX")
    import tensorrt_rtx as real
    from cuda.bindings import driver

    pairs = [
        (doubles.EngineDouble, real.ICudaEngine),
        (doubles.ContextDouble, real.IExecutionContext),
        (doubles.TensorIOMode, real.TensorIOMode),
        (doubles.DataType, real.DataType),
        (double.library.module, real),
        (double.driver(driver), driver),
    ]
    for fake, genuine in pairs:
        names = [name for name in dir(fake) if not name.startswith("_")]
        assert names and [name for name in names if not hasattr(genuine, name)] == []


@pytest.mark.parametrize("kernel_nms", [True, False])
@pytest.mark.parametrize("ensemble", ["all", "last"])
def test_replayed_frames_equal_onnxruntime(double, reference, monkeypatch, request, ensemble, kernel_nms):
    request.getfixturevalue("library") if kernel_nms else monkeypatch.setattr(native, "is_built", lambda: False)
    detector = open_detector()
    for seed, scene in enumerate([*SCENES, SCENES[0][:120, :250]]):
        options = {"steps": 3, "boxes": 40, "seed": seed, "ensemble": ensemble, "score": 0.05}
        assert_same(detector(scene, **options), reference(scene, **options))
    assert double.log.count("capture") == 1
    assert ("nms" in double.log) == kernel_nms


def test_a_warm_frame_is_one_upload_one_launch_and_one_download(double, library):
    detector = open_detector()
    detector(SCENES[0], steps=4, boxes=20)
    double.log.clear()
    detector(SCENES[1], steps=4, boxes=20)
    assert double.log == ["upload", "resize", "launch", "download", "synchronize"]


def test_each_image_of_a_batch_gets_its_own_result(double, reference, bundle_copy):
    bundle = Bundle.open(bundle_copy)
    builder.build(bundle, "fp32", store.Profile.of(bundle, batch=3))
    detector, options = open_detector(bundle_copy), {"steps": 2, "boxes": 30, "score": 0.05}
    double.log.clear()
    for found, scene in zip(detector(SCENES, **options), SCENES, strict=True):
        assert_same(found, reference(scene, **options))
    assert double.log.count("launch") == 1


def test_fp16_features_cross_between_the_engines(double, reference):
    best = open_detector(precision="fp16")(SCENES[0], score=0)
    assert best.scores[0] == pytest.approx(reference(SCENES[0], score=0).scores[0], abs=0.05)


def test_interleaved_steps_and_threads(double, reference):
    detector, options = open_detector(), {"steps": 2, "boxes": 30, "score": 0.05}
    runs = [detector.steps(scene, **options) for scene in SCENES]
    *_, stepwise = zip(*runs, strict=True)
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda scene: detector(scene, **options), SCENES))
    for scene, *results in zip(SCENES, stepwise, threaded, strict=True):
        for found in results:
            assert_same(found, reference(scene, **options))


def test_captures_are_bounded_and_closing_frees_everything(double, monkeypatch):
    monkeypatch.setattr(frames, "MAX_FRAMES", 2)
    with open_detector() as detector:
        for boxes in range(1, 6):
            detector(SCENES[0], boxes=boxes)
        assert len(double.graphs) == 2
    assert not double.graphs and not double.allocations
    with pytest.raises(DiffdetError, match="closed"):
        detector(SCENES[0])


def test_more_boxes_than_the_profile_builds_larger_engines(double, reference, bundle_copy):
    found = open_detector(bundle_copy)(SCENES[0], boxes=700, score=0.05)
    assert_same(found, reference(SCENES[0], boxes=700, score=0.05))
    assert sorted(e.record.profile.boxes for e in store.Engines.stored(Bundle.open(bundle_copy))) == [300, 700]


def test_the_probe_runs_once_for_each_gpu(double, bundle_copy):
    open_detector(bundle_copy)
    assert "execute" in double.log
    double.log.clear()
    open_detector(bundle_copy)
    assert "execute" not in double.log


@pytest.mark.parametrize(("graph", "output"), [("backbone", "p[234]"), ("head", "scores|boxes")])
def test_an_engine_that_disagrees_is_refused_every_time(double, bundle_copy, monkeypatch, graph, output):
    def miscompile(content, precision, profile, plugins, wide):
        model = doubles.onnx.load_from_string(content)
        if any(tensor.name == "image" for tensor in model.graph.input) == (graph == "backbone"):
            for node in model.graph.node:
                node.op_type = "Abs" if node.op_type == "Relu" else node.op_type
        return doubles.compile_graph_double(model.SerializeToString(), precision, profile, plugins, wide)

    monkeypatch.setattr(builder, "compile_graph", miscompile)
    for _ in range(2):
        with pytest.raises(DiffdetError, match=f"disagrees with FP32 on the probe image: the {graph}'s '({output})'"):
            open_detector(bundle_copy, "fp16")


def test_a_damaged_engine_names_the_command(double, bundle_copy):
    open_detector(bundle_copy)
    next(bundle_copy.glob("engines/head*")).write_bytes(b"damaged")
    with pytest.raises(DiffdetError, match=r"head.*damaged.*; run: diffdet build .* --precision fp32"):
        open_detector(bundle_copy)


def test_a_device_needs_only_engines_probe_and_manifest(double, bundle_copy):
    open_detector(bundle_copy)
    for path in [*bundle_copy.glob("*.onnx"), bundle_copy / "model.safetensors"]:
        path.unlink()
    assert len(open_detector(bundle_copy)(SCENES[0], score=0))
    double.library.module.__version__ = "11.0.0"
    with pytest.raises(DiffdetError, match=r"TensorRT 10\.3\.0.*TensorRT 11\.0\.0.*diffdet build"):
        open_detector(bundle_copy)


def test_stale_engines_are_rebuilt(double, bundle_copy):
    open_detector(bundle_copy)
    double.library.module.__version__ = "11.0.0"
    open_detector(bundle_copy)
    versions = {json.loads(path.read_text())["tensorrt"] for path in bundle_copy.glob("engines/*.json")}
    assert versions == {"TensorRT 10.3.0", "TensorRT 11.0.0"}


class CudaArrayDouble:
    """Host memory that describes itself as a CUDA array, which the kernels' host twins can read."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, {**array.__array_interface__, "stream": 5}


@pytest.fixture
def awaited(monkeypatch):
    streams = []
    monkeypatch.setattr(gpu, "await_image", lambda address, stream: streams.append(stream))
    return streams


def test_gpu_images_are_read_where_they_lie(double, library, reference, awaited):
    detector, wanted = open_detector(), reference(SCENES[0])
    bgra = np.pad(SCENES[0][..., ::-1], ((0, 0), (0, 9), (0, 1)))[:, :-9]  # with a pitch
    detector(SCENES[1])
    double.log.clear()
    assert_same(detector(CudaArrayDouble(bgra), bands=(3, 2, 1)), wanted)
    assert double.log.count("upload") == 1 and awaited == [5]  # the noise of the new settings
    *_, last = detector.steps(CudaArrayDouble(SCENES[0]))
    assert_same(last, wanted)
    assert_same(detector(CudaArrayDouble(SCENES[0]), tile=128), reference(SCENES[0], tile=128))
    with pytest.raises(DiffdetError, match="need a GPU back end"):
        reference(CudaArrayDouble(SCENES[0]))
    with pytest.raises(DiffdetError, match="side by side"):
        detector(CudaArrayDouble(SCENES[0][:, ::2]))


def test_a_gpu_camera_may_refill_its_buffer(double, library, reference, awaited):
    buffer = CudaArrayDouble(SCENES[0].copy())
    camera = (np.copyto(buffer.array, scene) or buffer for scene in SCENES)
    for scene, (_, found) in zip(SCENES, list(open_detector().stream(camera)), strict=True):
        assert_same(found, reference(scene))


def test_an_integrated_gpu_needs_no_upload(double, library, reference, monkeypatch):
    monkeypatch.setattr(gpu, "shares_memory", lambda: True)
    detector = open_detector()
    detector(SCENES[0])
    double.log.clear()
    assert_same(detector(SCENES[1]), reference(SCENES[1]))
    assert double.log == ["resize", "launch", "download", "synchronize"]


def test_a_sweep_shares_one_run_of_the_backbone(double, reference):
    detector = open_detector()
    options = [{"steps": steps, "boxes": boxes} for steps in (1, 2) for boxes in (20, 40)]
    double.log.clear()
    for found, own in zip(detector.sweep(SCENES[0], [detector.settings(**o) for o in options]), options, strict=True):
        assert_same(found, reference(SCENES[0], **own))
    assert double.log.count("execute") == 1 + 6


def test_int8_engines_are_checked_against_the_simulated_errors(double, calibrated_copy):
    assert len(open_detector(calibrated_copy, "int8")(SCENES[0]))
    shutil.rmtree(calibrated_copy / "engines")
    record = calibrated_copy / "calibrated" / "calibration.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "probe_errors": {}}))
    with pytest.raises(DiffdetError, match="int8 engine on GPU double disagrees"):
        open_detector(calibrated_copy, "int8")


def test_those_who_open_a_bundle_at_once_build_it_once(double, bundle_copy, monkeypatch):
    built = []
    monkeypatch.setattr(builder, "compile_graph", lambda *own: built.append(1) or doubles.compile_graph_double(*own))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: open_detector(bundle_copy), range(3)))
    assert len(built) == 2
