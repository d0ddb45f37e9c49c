"""The TensorRT back end over the driver's stand-in: cut graphs, kernels, capture and replay. No GPU runs here."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from diffdet import Detector, DiffdetError
from diffdet.benchmarks.peer_timing import BackendPeer
from diffdet.benchmarks.sweeping import sweep
from diffdet.data.files import user_cache
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.tensorrt import builder, store
from diffdet.engine.backends.tensorrt.runner import TensorRtBackend
from diffdet.engine.bundle import Bundle
from diffdet.engine.cuda import transfers
from diffdet.engine.graphs.plan import STANDARD
from stand_in import tensorrt_double
from support import assert_same

SCENES = [radar_scene(128, 256, seed)[0] for seed in range(3)]
QUICK = {"steps": 2, "boxes": 30, "score": 0.05}
NMS = [f"diffdet_nms_{name}" for name in ("select", "sort", "compare", "sweep")]
both_libraries = pytest.mark.parametrize("gpu", ["cuda-bindings", "pycuda"], indirect=True)


def open_detector(bundle=None, precision="fp32"):
    return Detector(bundle, backend="tensorrt", precision=precision)


def test_the_double_offers_only_what_the_real_api_has(gpu):
    real = pytest.importorskip("tensorrt_rtx")
    pairs = [
        (tensorrt_double.EngineDouble, real.ICudaEngine),
        (tensorrt_double.ContextDouble, real.IExecutionContext),
        (tensorrt_double.RuntimeConfigDouble, real.IRuntimeConfig),
        (tensorrt_double.RuntimeCacheDouble, real.IRuntimeCache),
        (tensorrt_double.TensorIOMode, real.TensorIOMode),
        (tensorrt_double.DataType, real.DataType),
        (gpu.tensorrt.module, real),
    ]
    for double, genuine in pairs:
        names = [name for name in dir(double) if not name.startswith("_")]
        assert names and [name for name in names if not hasattr(genuine, name)] == []


@both_libraries
@pytest.mark.parametrize("ensemble", ["all", "last"])
def test_replayed_frames_equal_onnxruntime(gpu, reference, ensemble):
    detector = open_detector()
    gpu.take_calls()
    for seed, scene in enumerate([*SCENES, SCENES[0][:120, :250]]):
        options = {"steps": 3, "boxes": 40, "seed": seed, "ensemble": ensemble, "score": 0.05}
        assert_same(detector(scene, **options), reference(scene, **options))
    calls = gpu.take_calls()
    assert calls.count("capture") == 1 and "diffdet_roi_align_float_fields" in calls


def test_it_is_the_default_and_takes_the_defaults(gpu, reference):
    detector = Detector()
    assert (detector.backend, detector.precision, detector.device) == ("tensorrt", "fp16", "CPU stand-in")
    gpu.take_calls()
    assert_same(detector(SCENES[0]), reference(SCENES[0]), overlap=0.7, score=0.1)
    assert {"diffdet_roi_align_half_fields", "diffdet_filtered_roi_align"} <= set(gpu.take_calls())


@both_libraries
def test_a_warm_frame_is_one_upload_one_graph_and_one_download(gpu):
    detector = open_detector()
    detector(SCENES[0], steps=4, boxes=20)
    gpu.take_calls()
    detector(SCENES[1], steps=4, boxes=20)
    assert gpu.take_calls() == ["upload", "diffdet_resize", "graph", "download", "wait"]


@both_libraries
def test_a_warm_step_is_one_graph_and_one_wait(gpu, reference):
    detector, options = open_detector(), {**QUICK, "steps": 3, "ensemble": "all"}
    next(detector.steps(SCENES[0], **options))  # given up, as at a deadline
    gpu.take_calls()
    calls = []
    for found, wanted in zip(detector.steps(SCENES[1], **options), reference.steps(SCENES[1], **options), strict=True):
        assert_same(found, wanted)
        calls.append(gpu.take_calls())
    step = ["graph", *NMS, "download", "wait"]
    assert calls == [["upload", "diffdet_resize", "graph", *step], step, step]


def test_once_warm_nothing_makes_a_context_or_allocates_over_40_image_sizes(gpu):
    detector, options = open_detector(), {"steps": 2, "boxes": 4}
    scene = radar_scene(256, 256)[0]
    images = [scene[: 32 * rows - cols, : 32 * cols - rows] for rows in range(1, 6) for cols in range(1, 9)]
    variants = [detector.settings(steps=1, boxes=boxes, seed=seed) for boxes in (2, 4) for seed in (0, 1)]

    def every_way():
        for image in images:
            detector(image, **options)
            list(detector.steps(image, **options))
            sweep(detector, image, variants)
        list(detector.stream(images, **options))
        return gpu.take_calls()

    gpu.take_calls()
    assert every_way().count("context") == 40 * (1 + 2 * 2)  # a backbone, and two pieces for each count of boxes
    calls = every_way()
    assert not {"context", "allocate", "free", "capture", "engine", "pageable-upload"} & set(calls)
    assert calls.count("wait") == 40 * (1 + 2 + len(variants) + 1)


@both_libraries
def test_a_stream_keeps_two_frames_in_flight_apart(gpu, reference):
    detector = open_detector()
    scenes = [*SCENES, SCENES[0][:100, :230], SCENES[1][:60], *SCENES[::-1]]
    next(detector.stream(scenes, **QUICK))  # given up with a frame in flight
    for scene, (_, found) in zip(scenes, detector.stream(scenes, **QUICK), strict=True):
        assert_same(found, reference(scene, **QUICK))


@pytest.mark.parametrize("on_host", [False, True])
def test_an_image_that_is_shrunk(gpu, reference, monkeypatch, on_host):
    if on_host:
        monkeypatch.setattr(transfers, "_MAX_SOURCE_BYTES", 1000)
    scene = radar_scene(128, 1100)[0]
    assert_same(open_detector()(scene, tile=0, **QUICK), reference(scene, tile=0, **QUICK))
    assert ("diffdet_resize_table" in gpu.take_calls()) != on_host


def test_each_image_of_a_batch_gets_its_own_result(gpu, reference, bundle_copy):
    bundle = Bundle.open(bundle_copy)
    builder.build(bundle, "fp32", store.Profile.of(bundle, batch=3))
    detector, options = open_detector(bundle_copy), {**QUICK, "ensemble": "all"}
    gpu.take_calls()
    for found, scene in zip(detector(SCENES, **options), SCENES, strict=True):
        assert_same(found, reference(scene, **options))
    assert gpu.take_calls().count("graph") == 1


@both_libraries
def test_interleaved_steps_and_threads(gpu, reference):
    detector = open_detector()
    runs = [detector.steps(scene, **QUICK) for scene in SCENES]
    for run in runs:
        next(run)
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda scene: detector(scene, **QUICK), SCENES))
    for scene, run, found in zip(SCENES, runs, threaded, strict=True):
        assert_same(found, reference(scene, **QUICK))
        assert_same(next(run), reference(scene, **QUICK))


def test_a_sweep_shares_one_run_of_the_backbone(gpu, reference):
    detector = open_detector()
    options = [
        {"steps": steps, "boxes": boxes, "ensemble": rule, "score": 0.05}
        for steps in (1, 2) for boxes in (20, 40) for rule in ("all", "last")
    ]  # fmt: skip
    variants = [detector.settings(**variant) for variant in options]
    sweep(detector, SCENES[1], variants)
    gpu.take_calls()
    for found, variant in zip(sweep(detector, SCENES[0], variants), options, strict=True):
        assert_same(found, reference(SCENES[0], **variant))
    assert gpu.take_calls().count("graph") == 1 + 6


def test_frames_are_bounded_by_memory(gpu):
    gpu.become(memory_mb=128)
    detector, used = open_detector(), []
    for boxes in range(1, 13):
        detector(SCENES[0][:, : 64 * (1 + boxes % 3)], boxes=boxes, steps=1)
        used.append(gpu.live_objects)
    assert max(used[6:]) <= max(used[:6]) and "free" in gpu.take_calls()


def test_a_frame_beyond_the_budget_is_kept_until_it_grows(gpu):
    detector = open_detector()
    detector.sampler._budget = 0

    def captures(boxes):
        gpu.take_calls()
        detector(SCENES[0], boxes=boxes, steps=1)
        return gpu.take_calls().count("capture")

    assert [captures(boxes) for boxes in (4, 4, 5, 4, 4)] == [1, 0, 1, 1, 0]


def test_more_boxes_than_the_profile_builds_larger_engines(gpu, reference, bundle_copy):
    detector = open_detector(bundle_copy)
    usual = store.Profile.of(Bundle.open(bundle_copy)).boxes
    unfinished = detector.steps(SCENES[1], **QUICK)
    next(unfinished)
    options = {"boxes": usual + 1, "steps": 1, "score": 0.3}
    assert_same(detector(SCENES[0], **options), reference(SCENES[0], **options))
    assert_same(next(unfinished), reference(SCENES[1], **QUICK))
    stored = store.StoredEngines.find_all(Bundle.open(bundle_copy))
    assert sorted(engines.metadata.profile.boxes for engines in stored) == [usual, usual + 1]


def test_the_peer_of_standard_operators_gives_our_detections(gpu, reference):
    peer = BackendPeer(TensorRtBackend(Bundle.open(), "fp32", STANDARD), reference.settings(**QUICK))
    gpu.take_calls()
    assert_same(peer(SCENES[0]), reference(SCENES[0], **QUICK))
    peer.sampler.close()
    assert not any("roi_align" in call for call in gpu.take_calls())


def test_bench_times_each_stage(gpu, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("diffdet.benchmarks.latency._first_detection", lambda *_: 1.0)  # it would have no stand-in
    options = ["--size", 128, "--steps", 2, "--boxes", 20, "--seconds", 0, "--json", tmp_path / "a.json"]
    assert cli("bench", *options)[0] == 0
    result = json.loads((tmp_path / "a.json").read_text())
    assert list(result["stages"])[1:] == ["resize", "backbone", "step 1", "step 2", "NMS"]
    assert result["backend"] == "tensorrt" and result["gpu_in_use_mb"] > 0


def test_the_probe_runs_once_for_each_gpu(gpu, bundle_copy):
    open_detector(bundle_copy)
    assert "engine" in gpu.take_calls()
    open_detector(bundle_copy)
    assert "engine" not in gpu.take_calls()


@pytest.mark.parametrize(("graph", "output"), [("backbone", "p[234]"), ("head", "scores|boxes")])
def test_an_engine_that_disagrees_is_refused_every_time(gpu, bundle_copy, monkeypatch, graph, output):
    def miscompile(model, profile):
        if any(tensor.name == "image" for tensor in model.graph.inputs) == (graph == "backbone"):
            for node in model.graph:
                node.op_type = "Abs" if node.op_type == "Relu" else node.op_type
        return tensorrt_double.compile_graph_double(model, profile)

    monkeypatch.setattr(builder, "compile_graph", miscompile)
    for _ in range(2):
        with pytest.raises(DiffdetError, match=f"disagrees with FP32 on the probe image: the {graph}'s '({output})'"):
            open_detector(bundle_copy, "fp16")


def test_a_damaged_engine_names_the_command(gpu, bundle_copy):
    open_detector(bundle_copy)
    next(bundle_copy.glob("engines/head*")).write_bytes(b"damaged")
    with pytest.raises(DiffdetError, match=r"head.*damaged.*; run: diffdet build .* --precision fp32"):
        open_detector(bundle_copy)


def test_a_device_needs_only_engines_probe_and_manifest(gpu, bundle_copy):
    open_detector(bundle_copy)
    for path in [*bundle_copy.glob("*.onnx"), bundle_copy / "model.safetensors"]:
        path.unlink()
    assert len(open_detector(bundle_copy)(SCENES[0], score=0))
    gpu.tensorrt.module.__version__ = "11.0.0"
    with pytest.raises(DiffdetError, match=r"TensorRT 10\.3\.0.*TensorRT 11\.0\.0.*diffdet build"):
        open_detector(bundle_copy)


def test_stale_engines_are_rebuilt(gpu, bundle_copy):
    open_detector(bundle_copy)
    gpu.tensorrt.module.__version__ = "11.0.0"
    open_detector(bundle_copy)
    versions = {json.loads(path.read_text())["tensorrt"] for path in bundle_copy.glob("engines/*.json")}
    assert versions == {"TensorRT 10.3.0", "TensorRT 11.0.0"}


def test_rtx_contexts_share_one_runtime_cache_that_is_saved(gpu, monkeypatch):
    tensorrt_double.install(monkeypatch, rtx=True)
    for lives in (b"1", b"2"):
        gpu.take_calls()
        with open_detector() as detector:
            detector([SCENES[0], SCENES[0][:64]], **QUICK)
        assert gpu.take_calls().count("runtime-cache") == 1
        assert [path.read_bytes() for path in user_cache().glob("rtx-runtime/*.cache")] == [lives]


class CudaArray:
    """An image in the stand-in's device memory, which describes itself as torch and CuPy do."""

    def __init__(self, detector, pixels, window=np.s_[:]):
        with detector.sampler.exclusive():
            self._buffer = detector.sampler.backend.cuda.empty(pixels.shape, np.uint8)
        self.pixels = tensorrt_double.view(self._buffer.address, pixels.shape)
        self.pixels[...] = pixels
        self.__cuda_array_interface__ = self.pixels[window].__array_interface__


def test_gpu_images_are_read_where_they_lie(gpu, reference):
    detector, wanted = open_detector(), reference(SCENES[0])
    rgb = CudaArray(detector, SCENES[0])
    bgra = CudaArray(detector, np.pad(SCENES[0][..., ::-1], ((0, 0), (0, 9), (0, 1))), np.s_[:, :-9])  # with a pitch
    detector(SCENES[1])
    gpu.take_calls()
    assert_same(detector(bgra, bands=(3, 2, 1)), wanted)
    assert gpu.take_calls() == ["wait-for-legacy-stream", "diffdet_resize", "graph", "download", "wait"]
    *_, last = detector.steps(rgb)
    assert_same(last, wanted)
    assert_same(detector(rgb, tile=128), reference(SCENES[0], tile=128))
    with pytest.raises(DiffdetError, match="need a GPU back end"):
        reference(rgb)
    with pytest.raises(DiffdetError, match="side by side"):
        detector(CudaArray(detector, SCENES[0], np.s_[:, ::2]))


def test_a_gpu_camera_may_refill_its_buffer(gpu, reference):
    detector = open_detector()
    buffer = CudaArray(detector, SCENES[0])

    def camera():
        for scene in SCENES:
            buffer.pixels[...] = scene
            yield buffer

    for scene, (_, found) in zip(SCENES, list(detector.stream(camera(), **QUICK)), strict=True):
        assert_same(found, reference(scene, **QUICK))


@both_libraries
def test_an_integrated_gpu_needs_no_upload(gpu, reference):
    gpu.become(integrated=1)
    detector = open_detector()
    detector(SCENES[0], **QUICK)
    gpu.take_calls()
    assert_same(detector(SCENES[1], **QUICK), reference(SCENES[1], **QUICK))
    assert gpu.take_calls() == ["diffdet_resize", "graph", "download", "wait"]


def test_int8_engines_are_checked_against_the_simulated_errors(gpu, calibrated_copy):
    assert len(open_detector(calibrated_copy, "int8")(SCENES[0]))
    shutil.rmtree(calibrated_copy / "engines")
    record = calibrated_copy / "calibrated" / "calibration.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "probe_errors": {}}))
    with pytest.raises(DiffdetError, match="int8 engine on CPU stand-in disagrees"):
        open_detector(calibrated_copy, "int8")


def test_those_who_open_a_bundle_at_once_build_it_once(gpu, bundle_copy, monkeypatch):
    built = []

    def counting_compile(model, profile):
        built.append(model)
        return tensorrt_double.compile_graph_double(model, profile)

    monkeypatch.setattr(builder, "compile_graph", counting_compile)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: open_detector(bundle_copy), range(3)))
    assert len(built) == 3  # the backbone, and the head before and after its pooling


def test_eval_of_ssdd_is_within_0_3_of_onnxruntime(gpu, cli, shared, tmp_path):
    def ap50(backend):
        result = tmp_path / f"{backend}.json"
        assert cli("eval", shared / "data/ssdd", "--backend", backend, "--precision", "fp32", "--json", result)[0] == 0
        return json.loads(result.read_text())["ap50"]

    ours, wanted = ap50("tensorrt"), ap50("onnxruntime")
    print(f"AP50 {ours:.3f} over the stand-in, {wanted:.3f} on ONNX Runtime")
    assert gpu.take_calls().count("graph") >= 155 and wanted > 90 and ours == pytest.approx(wanted, abs=0.3)
