"""Leaks of GPU memory. The driver counts every process's memory, so `make gpu-check` runs this file alone."""

import pytest
from diffdet import Detector
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.selection import runnable
from diffdet.engine.cuda import driver

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_opening_and_closing_leaks_no_gpu_memory(backend):
    if "fp16" not in runnable()[backend]:
        pytest.skip(f"the back end {backend} cannot run here")
    scene = radar_scene(256, 384)[0]
    long_lived = Detector(None, backend, "fp16")  # gives the context in which the driver is asked

    def memory_after(cycles):
        for _ in range(cycles):
            with Detector(None, backend, "fp16") as detector:
                detector(scene)
        with long_lived.sampler.exclusive():
            return driver.memory_in_use()

    before = memory_after(3)
    assert memory_after(20) - before < 64 << 20
