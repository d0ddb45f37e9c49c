"""Latency and accuracy."""

from typing import NamedTuple


class Job(NamedTuple):
    """A full-size model with random weights, and the frame that `bench --job` times it on."""

    family: str
    classes: int
    size: tuple[int, int]  # width, height
    boxes: int


JOBS = {
    "reference": Job("rediffdet-baseline", 15, (1024, 1024), 900),
    "diffusiondet": Job("diffusiondet", 80, (1216, 800), 300),
}
