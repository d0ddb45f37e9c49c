import json

import pytest
from diffdet.cli import build_parser
from diffdet.data.images import read_image
from diffdet.engine.cuda import driver
from diffdet.errors import EXTRAS
from support import assert_refused, write_dataset


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "data", count=2)


def test_without_arguments_the_commands_are_listed(cli):
    code, out, _ = cli()
    assert code == 2 and "get started:" in out and "diffdet demo" in out


def test_every_option_has_help():
    (commands,) = (action.choices for action in build_parser()._actions if isinstance(action.choices, dict))
    assert [(name, a.dest) for name, parser in commands.items() for a in parser._actions if not a.help] == []


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["evaluate", "data"], "did you mean 'eval'?"),
        (["scene.png"], "'scene.png' is not a command"),
        (["build", "--model", "bundle"], "as in 'diffdet build BUNDLE'"),
        (["detect", "x.png", "--conf", "0.3"], "--conf 0.3; see 'diffdet detect --help'"),
    ],
)
def test_a_slip_points_to_the_right_help(cli, words, advice):
    assert_refused(cli(*words), advice)


def test_a_choice_may_be_typed_in_capitals():
    args = build_parser().parse_args(["detect", "x.png", "--precision", "FP16", "--backend", "TensorRT"])
    assert (args.precision, args.backend) == ("fp16", "tensorrt")


def test_detect_prints_or_writes(cli, dataset, tmp_path):
    image = dataset / "images" / "0.png"
    code, out, _ = cli("detect", image)
    assert cli("detect", image.parent, "--out", tmp_path / "out")[0] == code == 0
    records = json.loads((tmp_path / "out" / "0.png.json").read_text())["detections"]
    assert [line.split("\t")[1] for line in out.splitlines()] == [record["class"] for record in records] != []
    assert read_image(tmp_path / "out" / "1.png.detections.jpg").shape == (256, 256, 3)


def test_inputs_with_one_name_keep_their_own_results(cli, tmp_path):
    sources = [write_dataset(tmp_path / name, count=1) / "images" for name in "ab"]
    assert cli("detect", *sources, "--out", tmp_path / "out", "--format", "json")[0] == 0
    assert len(list((tmp_path / "out").rglob("*.json"))) == 2


def test_an_input_is_never_overwritten(cli, dataset):
    images = dataset / "images"
    (images / "1.png").rename(images / "0.png.detections.jpg")
    assert_refused(cli("detect", images, "--out", images), "would be overwritten")


def test_one_bad_file_does_not_stop_the_rest(cli, dataset, tmp_path):
    (dataset / "images" / "0.png").write_bytes(b"")
    code, _, err = cli("detect", dataset / "images", "--out", tmp_path / "out", "--format", "json")
    assert code == 2 and "0.png" in err
    assert [path.name for path in (tmp_path / "out").glob("*.json")] == ["1.png.json"]


@pytest.mark.parametrize("keep", [None, 0, 20, 2000])
def test_a_missing_or_corrupt_image(cli, dataset, tmp_path, keep):
    image = dataset / "images" / "0.png"
    image.unlink() if keep is None else image.write_bytes(image.read_bytes()[:keep])
    assert_refused(cli("detect", image, "--out", tmp_path / "out"), image)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["manifest.json", "backbone.onnx", "head.onnx", "model.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 1}'])
def test_a_missing_or_corrupt_bundle_file(cli, bundle_copy, tmp_path, name, content):
    (bundle_copy / name).unlink() if content is None else (bundle_copy / name).write_bytes(content)
    backend = "torch" if name.startswith("model") else "onnxruntime"
    assert_refused(cli("demo", "--model", bundle_copy, "--backend", backend, "--out", tmp_path / "out"), name)
    assert not (tmp_path / "out").exists()


def test_a_bundle_from_a_later_release(cli, bundle_copy):
    (bundle_copy / "manifest.json").write_text('{"format": 99}')
    assert_refused(cli("demo", "--model", bundle_copy), "format 99", "upgrade")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backend", "tensorrt"], "needs an NVIDIA GPU"),
        (["--backend", "onnxruntime", "--precision", "fp16"], "no fp16"),
        (["--backend", "caffe"], "--backend"),
        (["--model", "nowhere"], "does not exist"),
        (["--steps", "0"], "steps"),
        (["--steps", "two"], "--steps"),
        (["--boxes", "-3"], "boxes"),
        (["--score", "nan"], "score"),
    ],
)
def test_impossible_options(cli, dataset, tmp_path, monkeypatch, options, cause):
    monkeypatch.setattr(driver, "first_gpu", lambda: None)
    assert_refused(cli("detect", dataset / "images", "--out", tmp_path / "out", *options), cause)
    assert not (tmp_path / "out").exists()


def test_eval_reports_classes_that_the_model_lacks(cli, dataset, tmp_path):
    with (dataset / "labelTxt" / "0.txt").open("a") as file:
        file.write("0 0 5 0 5 5 0 5 buoy 0\n")
    code, out, _ = cli("eval", dataset, "--json", tmp_path / "ap.json")
    result = json.loads((tmp_path / "ap.json").read_text())
    assert code == 0 and "buoy (1)" in out and "ensemble last" in out and "false alarm" in out
    assert result["unknown"] == {"buoy": 1} and result["classes"]["ship"]["ap50"] > 90


@pytest.mark.parametrize("command", ["build", "detect", "eval", "bench", "report", "verify"])
def test_int8_without_a_calibration_says_how_to_make_one(cli, dataset, tmp_path, command):
    if command == "build":
        pytest.importorskip("tensorrt_rtx")
    arguments = {"detect": [dataset / "images"], "eval": [dataset], "report": [dataset, "--out", tmp_path / "out"]}
    assert_refused(cli(command, *arguments.get(command, []), "--precision", "int8"), "diffdet calibrate --images")


def test_doctor_runs_each_back_end_and_gives_commands(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(EXTRAS, "geo", ("a_module_that_is_absent",))
    code, out, _ = cli("doctor", "--json", tmp_path / "doctor.json")
    findings = {entry["subject"]: entry for entry in json.loads((tmp_path / "doctor.json").read_text())["findings"]}
    assert code == 0 and "run: pip install 'diffdet[geo]'" in out
    assert findings["back end onnxruntime"]["works"] and not findings["extra geo"]["works"]
    assert findings["GPU"]["works"] == bool(driver.gpu_name())
    assert driver.gpu_name() or "needs an NVIDIA GPU" in findings["back end tensorrt"]["detail"]
