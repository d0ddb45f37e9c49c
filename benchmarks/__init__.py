"""Measures latency and accuracy, and reports the results."""

from typing import NamedTuple


class Job(NamedTuple):
    """A full-size model with random weights, and the frame on which `bench --job` times it."""

    family: str
    classes: int
    size: tuple[int, int]  # width, height
    boxes: int


JOBS = {
    "reference": Job("rediffdet-baseline", 15, (1024, 1024), 900),
    "diffusiondet": Job("diffusiondet", 80, (1216, 800), 300),
}
