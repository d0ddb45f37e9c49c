"""The one-file detector, run by plain ONNX Runtime and held to the detector."""

import ast
import configparser
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from diffdet import Detector
from diffdet.benchmarks import accuracy
from diffdet.benchmarks import package as benchmark
from diffdet.data.drawing import write_picture
from diffdet.data.images import read_image
from diffdet.data.labels.dataset import read_dataset
from diffdet.data.results import Detections
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.onnxruntime import Session
from diffdet.engine.backends.tensorrt.builder import compile_graph
from diffdet.engine.backends.tensorrt.store import Profile
from diffdet.engine.bundle import Bundle
from diffdet.engine.graphs.editing import FLOAT, parse, serialise
from diffdet.engine.postprocess import suppress, to_detections
from diffdet.engine.sampling import Job, denoise
from diffdet.engine.settings import Settings
from diffdet.errors import installed
from diffdet.export.operators import unsupported
from diffdet.export.package import clients, selection
from diffdet.export.package.tracer import Traced, Tracer
from diffdet.geometry import iou
from diffdet.geometry.overlap import may_exceed
from diffdet.plugins import plugin
from hypothesis import given
from hypothesis import strategies as st
from packaged import as_detections, run_package
from support import assert_refused, assert_same, needs, random_boxes

MANIFEST = Bundle.open().manifest
SCENE = radar_scene(200, 300)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A package of the built-in model, with the default options and a size that needs padding."""
    from diffdet.cli import main

    out = tmp_path_factory.mktemp("package") / "out"
    assert main(["package", "--out", str(out), "--size", "300x200"]) == 0
    return out


@pytest.fixture(scope="module")
def detector():
    with Detector(backend="onnxruntime") as opened:
        yield opened


@pytest.fixture
def package(cli, tmp_path):
    def write(*options, size="300x200"):
        code, _, err = cli("package", *options, "--out", tmp_path / "out", "--size", size)
        assert code == 0, err
        return tmp_path / "out"

    return write


def test_the_file_gives_the_detectors_detections_and_its_own_expected_output(folder, detector):
    model = (folder / "model.onnx").read_bytes()
    onnx.checker.check_model(model, full_check=True)
    assert not unsupported(onnx.load_from_string(model)) and not parse(model).functions
    (rows,) = run_package(model, [SCENE])
    assert_same(as_detections(rows, MANIFEST), detector(SCENE, boxes=MANIFEST.boxes))
    assert (np.diff(rows[:, 4]) <= 0).all() and not rows[rows[:, 4] < MANIFEST.score].any()

    images = np.fromfile(folder / "test_input.bin", "<f4").reshape(1, 3, 200, 300)
    expected = np.fromfile(folder / "expected_output.bin", "<f4").reshape(1, MANIFEST.boxes, 7)
    assert expected.any()
    np.testing.assert_allclose(Session(model)({"images": images})["output0"], expected, atol=0.02)


def test_metadata_labels_and_the_configurations(folder):
    metadata = parse((folder / "model.onnx").read_bytes()).metadata_props
    literals = [ast.literal_eval(metadata[name]) for name in ("names", "imgsz", "stride", "batch", "end2end")]
    assert (metadata["task"], literals) == ("obb", [dict(enumerate(MANIFEST.classes)), [200, 300], 4, 1, True])
    assert tuple((folder / "labels.txt").read_text().splitlines()) == MANIFEST.classes
    assert clients.labels(["a;b", "two\nlines", " "]) == "a,b\ntwo lines\n2\n"
    assert (folder / "triton/diffdet/1/model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
    nvinfer = configparser.ConfigParser()
    nvinfer.read(folder / "nvinfer.txt")
    assert all((folder / nvinfer["property"][key]).is_file() for key in ("onnx-file", "labelfile-path"))
    assert nvinfer["property"].getint("num-detected-classes") == len(MANIFEST.classes)
    parser = (Path(__file__).parents[2] / "plugins/deepstream_parser.cpp").read_text()
    assert f"bool {nvinfer['property']['parse-bbox-func-name']}(" in parser


def test_options_are_fixed_in_the_file_and_weights_are_stored_once(package, folder, detector):
    chosen = {"steps": 4, "boxes": 50, "seed": 3, "ensemble": "all", "score": 0.1}
    out = package(*(f"--{name}={value}" for name, value in chosen.items()), "--batch=2", "--max-detections=250")
    images = [SCENE, radar_scene(200, 300, 1)[0]]
    output = run_package((out / "model.onnx").read_bytes(), images)
    assert output.shape == (2, 250, 7)
    for rows, image in zip(output, images, strict=True):
        assert_same(as_detections(rows, MANIFEST), detector(image, **chosen))

    def weights(path):
        graph = parse((path / "model.onnx").read_bytes()).graph
        return sum(weight.const_value.nbytes for weight in graph.initializers.values())

    assert weights(out) < 1.01 * weights(folder)


def test_a_bundle_of_format_1_and_a_test_image_of_ones_own(package, bundle_copy, tmp_path):
    fields = json.loads((bundle_copy / "manifest.json").read_text())
    fields = {name: value for name, value in fields.items() if name not in ("score", "cross_class_nms", "fixed_boxes")}
    (bundle_copy / "manifest.json").write_text(json.dumps({**fields, "format": 1}))
    write_picture(tmp_path / "scene.png", SCENE)
    out = package(bundle_copy, "--cpu", "--image", tmp_path / "scene.png")
    (rows,) = run_package((out / "model.onnx").read_bytes(), [SCENE])
    np.testing.assert_allclose(np.fromfile(out / "expected_output.bin", "<f4"), rows.ravel(), atol=1e-3)
    assert_same(as_detections(rows, MANIFEST), Detector(bundle_copy, "onnxruntime")(SCENE, boxes=MANIFEST.boxes))


def test_the_manuals_loop_by_hand_is_the_detectors(detector):
    page, names = (Path(__file__).parents[2] / "docs/bundle.md").read_text(), {}
    exec(page.partition("```python")[2].partition("```")[0], names)
    np.testing.assert_allclose(names["schedule"], detector.settings().coefficients, rtol=1e-6, atol=1e-9)
    packaged = Detections(*(names[name][names["kept"]] for name in ("boxes", "scores", "labels")), MANIFEST.classes)
    assert_same(packaged, detector(names["image"], boxes=MANIFEST.boxes))


def selection_graph(settings, width, height, most):
    """The selection and NMS alone."""
    count = settings.pooled_steps * settings.boxes
    shapes = {"boxes": (1, count, 5), "scores": (1, count, len(settings.manifest.classes))}
    inputs = [ir.val(name, FLOAT, shape) for name, shape in shapes.items()]
    tracer = Tracer(ir.Graph(inputs, [], nodes=[], opset_imports={"": 18}, name="selection"))
    traced = [Traced(tracer, value, shapes[value.name]) for value in inputs]
    tracer.graph.outputs.append(selection.detections(*traced, settings, width, height, most).value)
    return tracer.graph


def selector(graph):
    """A function from the steps' boxes and scores to the output's rows."""
    session = Session(serialise(ir.Model(graph, ir_version=10)))

    def select(boxes, scores):
        (output,) = session({"boxes": np.vstack(boxes)[None], "scores": np.vstack(scores)[None]}).values()
        return output[0]

    return select


@pytest.mark.parametrize(
    "changes",
    [
        {"nms": 0.2, "cross_class_nms": 0.5},
        {"nms": 0.6, "joint_top": True, "clip": "fields"},
        {"nms": 0.5, "clip": "corners", "upright": True},
        {"nms": 1.0, "upright": True},
    ],
    ids=str,
)
def test_selection_is_the_detectors_under_every_rule(changes):
    rng = np.random.default_rng(0)
    manifest = replace(MANIFEST, classes=("a", "b", "c"), **{"cross_class_nms": None, **changes})
    objects = random_boxes(rng, 12, extent=240, sides=(15, 60))  # some lie outside the image
    boxes = objects[rng.integers(0, 12, (3, 100))] + rng.normal(0, [3, 3, 2, 2, 0.1], (3, 100, 5)).astype(np.float32)
    boxes[..., 4] *= not manifest.upright
    scores = rng.random((3, 100, 3), np.float32) * np.float32([0.5, 0.8, 1])[:, None, None]
    settings = Settings(manifest, steps=3, boxes=100, score=0.35)
    wanted = to_detections(suppress(boxes, scores, settings), (160, 200), settings)
    select_all, select_five = (selector(selection_graph(settings, 200, 160, most)) for most in (400, 5))
    rows = select_all(boxes, scores)
    assert_same(as_detections(rows, manifest), wanted, score=0)
    np.testing.assert_array_equal(select_five(boxes, scores), rows[:5])
    boxes[1, 7, 2] = np.inf
    assert np.isnan(select_five(boxes, scores)).all()


def test_more_candidates_than_a_top_k_takes_lose_only_the_worst(monkeypatch):
    monkeypatch.setattr(selection, "MAX_TOP_K", 40)
    rng = np.random.default_rng(0)
    boxes, scores = random_boxes(rng, 2, 60), rng.random((2, 60, len(MANIFEST.classes)), np.float32)
    settings = Settings(MANIFEST, steps=2, boxes=60)
    graph = selection_graph(settings, 200, 160, 40)
    rows = selector(graph)(boxes, scores)
    assert max(node.inputs[1].const_value.numpy()[0] for node in graph if node.op_type == "TopK") == 40
    wanted = to_detections(suppress(boxes, scores, settings), (160, 200), settings)
    assert_same(as_detections(rows, MANIFEST), wanted.above(np.sort(scores, None)[-40]), score=0)


@given(st.integers(0, 2**32), st.floats(0, 0.9))
def test_the_filter_misses_no_pair_above_the_threshold(seed, threshold):
    boxes = random_boxes(np.random.default_rng(seed), 40, extent=60).astype(float)
    passed = may_exceed(boxes, threshold)
    assert passed[iou(boxes, boxes) > threshold + 1e-9].all() and not passed.all()


# The rest of an INT8 graph is in FP16, so the first case covers both.
@pytest.mark.parametrize(("precision", "batch"), [("int8", 1), pytest.param("fp16", 2, marks=pytest.mark.slow)])
def test_tensorrt_compiles_it_and_onnx_runtime_runs_it(package, calibrated, precision, batch, detector):
    out = package(calibrated, "--precision", precision, "--batch", batch)
    content = (out / "model.onnx").read_bytes()
    assert set(unsupported(onnx.load_from_string(content))) <= {"QuantizeLinear", "DequantizeLinear"}
    assert (b"DequantizeLinear" in content) == (precision == "int8")
    assert "tensorrt_plan" in (out / "triton/diffdet/config.pbtxt").read_text()
    packaged, wanted = as_detections(run_package(content, [SCENE] * batch)[-1], MANIFEST), detector(SCENE)
    assert np.median(iou(wanted.boxes, packaged.boxes).max(1)) > 0.8
    needs(installed("tensorrt_rtx"), "TensorRT-RTX")
    assert len(compile_graph(parse(content), Profile(1, 1, 32))) > 1e6


def test_int8_for_a_cpu_is_the_detectors(package, calibrated):
    out = package(calibrated, "--precision=int8", "--cpu", "--batch=2")
    rows = run_package((out / "model.onnx").read_bytes(), [SCENE[::-1], SCENE])[1]
    wanted = Detector(calibrated, "onnxruntime", "int8")(SCENE, boxes=MANIFEST.boxes)
    assert_same(as_detections(rows, MANIFEST), wanted, overlap=0.85, score=0.05)


def test_the_plugin_takes_each_pooling_and_its_library_is_copied(package, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(plugin, "LIBRARY", tmp_path / "libdiffdet_plugins.so")
    assert_refused(cli("package", "--plugin", "--size=64", "--out", tmp_path / "out"), "TENSORRT_ROOT")
    plugin.LIBRARY.write_bytes(b"a double of the library")
    out = package("--plugin", size="64")
    model = parse((out / "model.onnx").read_bytes())
    calls = [node for node in model.graph if node.domain]
    assert calls and not model.functions and all("plugin_namespace" in node.attributes for node in calls)
    assert (out / plugin.LIBRARY.name).read_bytes() == plugin.LIBRARY.read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--size=640by512", "640x512"),
        ("--size=16x512", "width"),
        ("--size=640x99999", "height"),
        ("--size=64 --batch=0", "batch"),
        ("--size=64 --batch=64 --boxes=4000", "batch can be 18"),
        ("--size=64 --max-detections=4000", "3840"),
        ("--size=64 --precision=int8", "calibrate"),
        ("--size=64 --precision=fp16 --cpu", "no fp16"),
        ("--size=64 --image=absent.png", "absent.png"),
    ],
)
def test_bad_options_write_nothing(cli, tmp_path, options, words):
    assert_refused(cli("package", "--out", tmp_path / "out", *options.split()), words)
    assert not list(tmp_path.iterdir())


def test_it_needs_no_pytorch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from diffdet.cli import main; sys.exit(main(sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", code, "package", "--out", tmp_path, "--size=64"], check=True)


def test_the_benchmark_times_both_forms(tmp_path, monkeypatch, capsys):
    write_picture(tmp_path / "scene.png", SCENE[:64, :96])
    monkeypatch.setattr(sys, "argv", ["package", str(tmp_path / "scene.png"), "--runs=1", "--steps=1", "--boxes=20"])
    benchmark.main()
    title, *rows = capsys.readouterr().out.splitlines()
    assert "96x64, steps 1, boxes 20" in title and len(rows) == 3 and rows[0].endswith(" 1.00")


def test_a_folder_in_use_is_left_alone(cli, folder):
    assert_refused(cli("package", "--out", folder, "--size=64"), "already exists")


def test_tritons_own_schema_reads_the_configuration(folder, tmp_path):
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = Path(os.environ.get("TRITON_SCHEMA", ""))
    if not schema.is_file() or not installed("grpc_tools"):
        pytest.skip("needs grpcio-tools, and model_config.proto of triton-inference-server/common in TRITON_SCHEMA")
    compiler = [sys.executable, "-m", "grpc_tools.protoc", f"-I{schema.parent}", f"-o{tmp_path / 'schema'}"]
    subprocess.run([*compiler, schema.name], check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "schema").read_bytes()).file
    config = message_factory.GetMessages(files)["inference.ModelConfig"]()
    text_format.Parse((folder / "triton/diffdet/config.pbtxt").read_text(), config)
    graph = parse((folder / "model.onnx").read_bytes()).graph
    declared = [(tensor.name, list(tensor.dims)) for tensor in (*config.input, *config.output)]
    assert declared == [(value.name, list(value.shape)) for value in (*graph.inputs, *graph.outputs)]
    assert (config.name, config.platform, config.max_batch_size) == ("diffdet", "onnxruntime_onnx", 0)


@pytest.mark.slow
def test_on_real_images_it_agrees_with_the_detector(package, shared, detector):
    samples = read_dataset(shared / "data/hit_uav")
    session = Session((package("--score=0", size="640x512") / "model.onnx").read_bytes())
    from_package, from_detector = [], []
    for image in (read_image(sample.image) for sample in samples):
        from_package.append(as_detections(run_package(session, [image])[0], MANIFEST))
        from_detector.append(detector(image, boxes=MANIFEST.boxes, score=0))
    for score in (MANIFEST.score, 0):
        pairs = [
            (packaged.above(score), wanted.above(score))
            for packaged, wanted in zip(from_package, from_detector, strict=True)
        ]
        overlaps = [iou(b.boxes, a.boxes) * (b.labels[:, None] == a.labels) for a, b in pairs]
        matched = np.concatenate([overlap.max(1, initial=0) >= 0.9 for overlap in overlaps])
        given = sum(len(packaged) for packaged, _ in pairs)
        print(f"from the score {score}: {matched.sum()} of the detector's {len(matched)}, among {given}")
        assert matched.sum() >= 0.98 * max(len(matched), given)
    ap50 = [accuracy.score(samples, results)[0].mean.ap50 for results in (from_package, from_detector)]
    print(f"AP50 {ap50[0]:.2f}, and the detector's {ap50[1]:.2f}")
    assert abs(ap50[0] - ap50[1]) <= 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"score": 0}, {"score": 0, "steps": 3, "boxes": 300, "ensemble": "all"}], ids=str
)
def test_the_fixed_work_of_nms_is_enough_for_real_images(shared, detector, monkeypatch, options):
    settings, cases = detector.settings(**options), []
    for dataset in ("hit_uav", "ssdd", "aerial_cars"):
        for sample in read_dataset(shared / "data" / dataset, ["train"])[::3][:12]:
            image = read_image(sample.image)[:512, :640]
            job, graphs = Job([image], settings), detector.sampler.backend
            features = {**graphs.backbone(job.pixels(), job.sizes), "size": job.sizes}
            steps = list(denoise(graphs.head, features, settings.noise[:, None], settings.coefficients))
            boxes, scores, _ = (np.vstack(part[-settings.pooled_steps :]) for part in zip(*steps, strict=True))
            cases.append((boxes, scores, to_detections(suppress(boxes, scores, settings), image.shape, settings)))

    def wrong(rounds, passes):
        """Detections that only one side has. Scores pass through unchanged, so they tell detections apart."""
        monkeypatch.setattr(selection, "ROUNDS", rounds)
        monkeypatch.setattr(selection, "PASSES", passes)
        select = selector(selection_graph(settings, 640, 512, settings.pooled_steps * settings.boxes))
        return sum(len({*select(boxes, scores)[:, 4], 0} ^ {*wanted.scores, 0}) for boxes, scores, wanted in cases)

    rounds, passes = selection.ROUNDS, selection.PASSES
    print(f"{len(cases)} images, {sum(len(wanted) for *_, wanted in cases)} detections; wrong ones with")
    print("fewer rounds:", [wrong(fewer, passes) for fewer in range(1, rounds)])
    print("fewer passes:", [wrong(rounds, fewer) for fewer in range(1, passes)])
    assert wrong(rounds, passes) == 0


CLIENT = """
import sys, numpy
from ultralytics import YOLO
from ultralytics.utils import ONLINE
assert not ONLINE
(result,) = YOLO(sys.argv[1])(sys.argv[2], conf=0.01)
numpy.savez(sys.argv[3], rows=result.obb.data.numpy(), names=list(result.names.values()))
"""


@pytest.mark.slow
def test_ultralytics_predicts_with_it(folder, detector, tmp_path):
    """Ultralytics is under the AGPL. It is installed apart, and runs in a process of its overlap, offline."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "client"]
    subprocess.run([*install, "ultralytics>=8.4,<8.5", "requests", "psutil"], check=True)
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics/settings.json").write_text('{"sync": false}')
    switches = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    switches["ORT_DISABLE_TELEMETRY"] = "1"
    write_picture(tmp_path / "scene.png", SCENE)
    subprocess.run(
        [sys.executable, "-c", CLIENT, folder / "model.onnx", "scene.png", "result.npz"],
        env={**os.environ, **switches, "PYTHONPATH": str(tmp_path / "client")},
        cwd=tmp_path,
        check=True,
    )
    result = np.load(tmp_path / "result.npz")
    assert tuple(result["names"]) == MANIFEST.classes
    rows = result["rows"][:, [0, 1, 2, 3, 5, 6, 4]]
    assert_same(as_detections(rows, MANIFEST), detector(SCENE, boxes=MANIFEST.boxes))
