"""What a run shows and keeps as it goes: validation, the best weights, the log, and going on for longer."""

import csv
from dataclasses import replace

import cv2
import pytest
import torch
from diffdet.benchmarks.accuracy import ClassAccuracy
from diffdet.models.checkpoint import Checkpoint
from diffdet.models.families import build_model
from diffdet.training.datasets import Datasets
from diffdet.training.evaluation import Evaluation
from diffdet.training.presets import PRESETS, Recipe
from support import TINY, assert_refused, write_dataset


@pytest.fixture
def dataset(tmp_path):
    write_dataset(tmp_path / "data" / "train", 4, 128)
    write_dataset(tmp_path / "data" / "val", 2, 128)
    return tmp_path / "data"


@pytest.fixture
def train(cli, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("diffdet.training.loop.initial_model", lambda spec, *_: build_model(spec))
    monkeypatch.setitem(PRESETS, "small", (TINY, Recipe(batch=2, boxes=10, crop=64, warmup=1, drops=(), freeze=False)))
    return lambda *options: cli("train", dataset, "--out", tmp_path / "run", *options)


def read_log(run):
    with (run / "log.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def script_validation(monkeypatch, values):
    """A double of validation, which gives these values of mAP in turn."""
    remaining = iter(values)
    monkeypatch.setattr(Evaluation, "validate", lambda *_: ClassAccuracy(1, 0.0, 0.0, next(remaining)))


def test_by_default_a_run_ends_with_the_accuracy_that_eval_gives_its_folder(cli, dataset, tmp_path):
    run = tmp_path / "run"
    code, _, err = cli(
        "train", dataset, "--out", run, "--init", "builtin", "--iterations", 1, "--batch", 2, "--crop", 64
    )
    assert code == 0 and "validating on 2 images" in err and "00:00 left" in err
    (row,) = read_log(run)
    assert float(row["val_ap50"]) > 50 and float(row["class_loss"]) > 0 and row["teacher_loss"] == ""
    code, out, _ = cli("eval", dataset, "--model", run)
    assert code == 0 and f"{float(row['val_map']):.2f}" in out
    assert cv2.imread(str(run / "log.png")).std() > 0


def test_the_best_weights_stay_beside_the_last_and_outlast_a_resumption(train, tmp_path, monkeypatch):
    run = tmp_path / "run"
    script_validation(monkeypatch, [10.0, 30.0, 20.0, 25.0, 40.0])
    assert train("--iterations", 6, "--val-every", 2)[0] == 0
    best, last = Checkpoint.read(run / "best.safetensors"), Checkpoint.read(run)
    assert (best.progress["iteration"], last.progress["iteration"]) == (4, 6)
    assert not torch.equal(best.model.encoder.classify.weight, last.model.encoder.classify.weight)

    code, _, err = train("--iterations", 8, "--resume")
    assert code == 0 and "from 6 to 8 iterations" in err
    assert Checkpoint.read(run / "best.safetensors").progress["iteration"] == 4
    assert Checkpoint.read(run / "model-6.safetensors").to_bytes() == last.to_bytes()
    assert [(row["iteration"], row["val_map"]) for row in read_log(run)] == [
        ("2", "10"),
        ("4", "30"),
        ("6", "20"),
        ("8", "25"),
    ]

    assert train("--iterations", 9, "--resume")[0] == 0
    assert Checkpoint.read(run / "best.safetensors").progress["iteration"] == 9


def test_a_refusal_to_resume_gives_both_values(train):
    assert train("--iterations", 2, "--val-every", 0)[0] == 0
    code, _, err = train("--iterations", 1, "--resume")
    assert code == 2 and "a run of 2 iterations, and now 1" in err
    code, _, err = train("--rate", 0.001, "--resume")
    assert code == 2 and "learning rate 4e-05, and now 0.001" in err


def test_validation_does_not_change_what_is_learnt(train, tmp_path):
    assert train("--iterations", 3, "--val-every", 1)[0] == 0
    assert train("--iterations", 3, "--val-every", 0, "--out", tmp_path / "blind")[0] == 0
    watched, blind = (Checkpoint.read(tmp_path / name).model.state_dict() for name in ("run", "blind"))
    torch.testing.assert_close(watched, blind, rtol=0, atol=0)
    assert not (tmp_path / "blind" / "best.safetensors").exists()


def test_a_users_log_is_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "log.csv").write_text("mine")
    code, _, err = train("--iterations", 1)
    assert code == 2 and "log.csv would be overwritten" in err and (tmp_path / "run" / "log.csv").read_text() == "mine"


def test_neither_training_images_nor_a_test_split_are_validated_on(dataset):
    datasets = Datasets([dataset])
    samples = datasets.read_train()
    assert {sample.image.parents[1].name for sample in datasets.read_val(samples, ["ship"]).samples} == {"val"}
    assert replace(datasets, ordinary=[dataset / "train"]).read_val(samples, ["ship"]).samples == []
    (dataset / "val").rename(dataset / "test")
    assert datasets.read_val(samples, ["ship"]).samples == []
    assert len(replace(datasets, val=[dataset / "test"]).read_val(samples, ["ship"]).samples) == 2


def test_val_must_have_other_images_than_those_trained_on(train, dataset):
    assert_refused(train("--val", dataset / "train"), "outside the training images")
