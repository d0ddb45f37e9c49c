"""Training runs, checkpoint files and models in memory run without an export."""

import numpy as np
import pytest
import torch
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.selection import open_backend
from diffdet.engine.bundle import PROBE, open_model
from diffdet.engine.checks import probe
from diffdet.export.bundling import export_model
from diffdet.models.checkpoint import Checkpoint, read_model
from support import assert_refused, tiny_model, write_dataset

SCENE = radar_scene(64, 96)[0]


@pytest.fixture
def run(tmp_path):
    """A finished run's folder, in which each file's first class has the file's name."""
    (tmp_path / "run").mkdir()
    for name in ("model", "checkpoint", "best"):
        saved = Checkpoint(tiny_model(classes=(name, "ship")), {"iteration": 3}, {"moment": torch.ones(2)})
        (tmp_path / "run" / f"{name}.safetensors").write_bytes(saved.to_bytes())
    return tmp_path / "run"


def test_which_file_a_path_means(run):
    assert read_model(run).spec.classes[0] == Detector(run).classes[0] == "model"
    assert Detector(str(run / "best.safetensors")).classes[0] == "best"
    (run / "model.safetensors").unlink()
    assert read_model(run).spec.classes[0] == Detector(run).classes[0] == "checkpoint"
    (run / "checkpoint.safetensors").unlink()
    with pytest.raises(DiffdetError, match=r"neither model\.safetensors nor checkpoint\.safetensors"):
        Detector(run)


def test_detect_and_eval_say_what_they_use_and_leave_the_run_alone(cli, run, tmp_path):
    (run / "model.safetensors").unlink()
    data, before = write_dataset(tmp_path / "data", 2), sorted(run.iterdir())
    for command in (["detect", data / "images", "--out", tmp_path / "out"], ["eval", data]):
        code, _, err = cli(*command, "--model", run)
        assert (code, err.count("has not finished"), err.count("using the back end torch")) == (0, 1, 1), err
    assert sorted(run.iterdir()) == before


def test_detect_does_not_keep_the_results_of_earlier_weights(cli, run, tmp_path):
    command = ["detect", write_dataset(tmp_path / "data", 1, 64) / "images", "--model", run, "--out", tmp_path / "out"]
    cli(*command)
    assert "finished by an earlier run" in cli(*command)[2]
    trained_on = read_model(run)
    trained_on.stages[-1].classify[-1].bias.data += 1
    (run / "model.safetensors").write_bytes(Checkpoint(trained_on).to_bytes())
    code, _, err = cli(*command)
    assert code == 0 and "finished by an earlier run" not in err


def test_what_needs_graphs_gives_the_export_command(cli, run, tmp_path):
    command = f"diffdet export {run} --out"
    assert_refused(cli("bench", "--model", run, "--backend", "openvino"), "back end openvino", command)
    assert_refused(cli("bench", "--model", run, "--backend", "torch", "--precision", "int8"), "int8", command)
    assert_refused(cli("package", run, "--size", 128, "--out", tmp_path / "out"), command)


def test_a_model_in_memory_detects_as_its_bundle_does_and_is_left_as_it_was(tmp_path):
    model = tiny_model().train()
    before, random_state = Checkpoint(model).to_bytes(), torch.get_rng_state()
    found = Detector(model)(SCENE, score=0)
    assert model.training and Checkpoint(model).to_bytes() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    exported = export_model(model, tmp_path / "bundle", with_graphs=False).path
    assert len(found) > 0
    np.testing.assert_array_equal(found.boxes, Detector(exported)(SCENE, score=0).boxes)


def test_it_has_a_probe_by_which_a_gpu_is_checked(run):
    bundle = open_model(run)
    backend = open_backend(bundle, "torch", "fp32")
    with backend.active():
        assert "scores" in probe.check(backend.graphs(probe.SHAPE), bundle.read(PROBE), "fp32", "the run")
