"""What training decides for the bundle: its score threshold, and whether an object can have two classes."""

from dataclasses import replace
from pathlib import Path

import pytest
from diffdet.benchmarks import accuracy
from diffdet.data.labels.sample import LabelledObject, Sample
from diffdet.data.ownership import LEDGER
from diffdet.export.bundling import describe
from diffdet.models.checkpoint import read_model
from diffdet.training import holdout, loop
from diffdet.training.nesting import classes_coincide
from support import write_dataset


def test_runs_of_neighbours_are_kept_apart_from_each_folder():
    samples = [Sample.of(Path(f"{name}/{n:04}.png"), []) for name, size in [("a", 400), ("b", 20)] for n in range(size)]
    kept, apart = holdout.split(samples * 2, 0.05)  # a dataset that is named twice must not leak
    numbers = {int(sample.image.stem) for sample in apart}
    assert len(numbers) == 20 and sum(n + 1 not in numbers for n in numbers) == 4
    assert len(kept) == 800 and not {s.image for s in kept} & {s.image for s in apart}
    assert holdout.split(samples, 0)[1] == []


def test_the_score_is_chosen_on_images_that_were_not_trained_on(cli, tmp_path, monkeypatch):
    trained, judged, chosen = [], [], []
    batches, add, best = loop.Batches, accuracy.Scorer.add, accuracy.Scorer.best_score
    monkeypatch.setattr(loop, "Batches", lambda samples, *rest: trained.extend(samples) or batches(samples, *rest))
    monkeypatch.setattr(accuracy.Scorer, "add", lambda self, s, found: judged.append(s) or add(self, s, found))
    monkeypatch.setattr(accuracy.Scorer, "best_score", lambda self: chosen.append(best(self)) or chosen[0])
    command = "train", write_dataset(tmp_path / "data", 8, 128), "--init", "builtin", "--iterations", 1, "--batch", 2
    code, _, err = cli(*command, "--holdout", 0.5, "--crop", 128, "--out", tmp_path / "run")
    assert code == 0 and "best F1 on the 4 images" in err
    assert len(trained) == len(judged) == 4 and not {s.image for s in trained} & {s.image for s in judged}
    manifest = describe(read_model(tmp_path / "run"))
    assert (manifest.score, manifest.cross_class_nms) == (chosen[0], 0.5)
    written = {path.name for path in (tmp_path / "run").iterdir()} - {LEDGER}
    assert written == {"checkpoint.safetensors", "model.safetensors", "log.csv", "log.png"}

    code, _, err = cli(*command, "--crop", 64, "--out", tmp_path / "few")
    assert code == 0 and "no images were kept apart" in err and read_model(tmp_path / "few").spec.score == 0.3


@pytest.mark.parametrize(("nested", "coincide"), [(1, False), (10, True)])
def test_classes_that_share_a_place_are_noticed(nested, coincide):
    both = Sample.of(
        Path(), [LabelledObject([50, 50, 90, 50, 0], "track"), LabelledObject([50, 50, 75, 45, 0], "field")]
    )
    apart = replace(both, boxes=both.boxes + [[0, 0, 0, 0, 0], [200, 0, 0, 0, 0]])  # noqa: RUF005
    assert classes_coincide([both] * nested + [apart] * 100, ("track", "field"), 0.5) == coincide
