from dataclasses import replace

import pytest
import torch
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from diffdet.training.appearance import ThermalSample
from diffdet.training.batches import Batches, UntaughtSample
from diffdet.training.presets import Recipe
from diffdet.training.teacher import Teacher
from support import TINY, tiny_model, write_dataset

CPU, RECIPE = torch.device("cpu"), Recipe(batch=8, crop=64, boxes=10)


@pytest.fixture
def samples(tmp_path):
    return read_dataset(write_dataset(tmp_path / "data", 2, 128))


def distance(student, batch):
    return Teacher(tiny_model(), TINY, CPU).loss(*student.encode_dense(batch.images, batch.sizes), batch)


def test_the_loss_is_about_zero_for_the_teachers_copy_and_pulls_another_model_towards_it(samples):
    batch = Batches(samples, TINY, RECIPE)[0]
    batch, student = batch._replace(images=batch.originals), tiny_model()
    copied = distance(student, batch).item()
    with torch.no_grad():
        for layer in student.pyramid.output:
            layer.weight.mul_(0.3)
    optimizer, losses = torch.optim.Adam(student.pyramid.output.parameters(), 3e-3), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(distance(student, batch))
        losses[-1].backward()
        optimizer.step()
    assert copied < 0.05 * losses[0] and losses[-1] < 0.7 * losses[0]


def test_the_teacher_sees_white_hot_whatever_the_student_sees(samples):
    thermal = [ThermalSample(**vars(sample)) for sample in samples]
    batch = Batches(thermal, TINY, replace(RECIPE, batch=32))[0]
    students, teachers = (
        pixels[:, 24:40, 24:40].flatten(1).median(1).values for pixels in (batch.images, batch.originals)
    )
    assert (students > 180).sum() > (teachers > 180).sum() + 3  # the sea is dark


def test_an_untaught_dataset_is_left_to_its_labels(samples):
    untaught = [UntaughtSample(**vars(sample)) for sample in samples]
    assert distance(tiny_model(), Batches(untaught, TINY, RECIPE)[0]) == 0
    stitched = Batches([samples[0], untaught[1]], TINY, replace(RECIPE, stitched=1.0))[0]
    shares = stitched.taught.float().mean((1, 2))
    assert ((shares > 0) & (shares < 1)).any()


def test_a_teacher_with_other_classes_is_refused():
    with pytest.raises(DiffdetError, match=r"the classes .* and the new model \('whale',\)"):
        Teacher(tiny_model(), replace(TINY, classes=("whale",)), CPU)
