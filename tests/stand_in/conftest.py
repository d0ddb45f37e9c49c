"""These tests load a stand-in for the driver into their process, so they run apart, by `pytest --stand-in`."""

import gc
import os
import sys

import pytest
from diffdet import Detector
from diffdet.engine.backends.tensorrt import runner
from diffdet.engine.cuda import driver, tuning
from stand_in import install_pycuda, libraries, tensorrt_double
from support import needs


@pytest.fixture(scope="session")
def reference():
    return Detector(backend="onnxruntime")


@pytest.fixture(scope="session")
def pycuda():
    needs(install_pycuda.FOLDER.is_dir(), "pycuda; run tests/stand_in/install_pycuda.py")
    libraries.driver()
    sys.path.append(str(install_pycuda.FOLDER))
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)  # it names hundreds of the driver's functions, which the stand-in lacks
    try:
        import pycuda.driver  # noqa: F401
    finally:
        sys.setdlopenflags(flags)


class StandIn:
    """The stand-in's GPU, with TensorRT's double on it."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._library = monkeypatch, libraries.driver()
        monkeypatch.setattr(tuning, "frame_milliseconds", self._clock_double)
        self.milliseconds = {"fused": 1.0, "unfused": 2.0}
        self.tensorrt = tensorrt_double.install(monkeypatch)

    def _clock_double(self, device, graphs, job):
        """The stand-in's speed says nothing, so a test chooses which frame is the faster."""
        return self.milliseconds["fused" if graphs._loaded.weights else "unfused"]

    def become(self, **settings):
        """Another GPU or driver: see the STAND_IN_ variables in driver.cpp."""
        for name, value in settings.items():
            self._monkeypatch.setenv(f"STAND_IN_{name.upper()}", str(value))
        driver.first_gpu.cache_clear()

    def take_calls(self):
        """What the host has asked of the GPU since the last time."""
        return self._library.stand_in_take_calls().decode().split()

    @property
    def live_objects(self):
        return self._library.stand_in_live_objects() + tensorrt_double.live_contexts()


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels-and-engines")


@pytest.fixture
def gpu(request, monkeypatch, private_cache, shared_cache):
    """Through cuda-bindings, or with `both_libraries` also through pycuda. Every test must leave the GPU empty."""
    with_pycuda = getattr(request, "param", None) == "pycuda"
    if with_pycuda:
        request.getfixturevalue("pycuda")
    monkeypatch.setattr(runner, "installed", lambda _: with_pycuda)
    if not {"bundle_copy", "calibrated_copy"} & set(request.fixturenames):  # those must find no engines
        monkeypatch.setenv("XDG_CACHE_HOME", str(shared_cache))
    stand_in = StandIn(monkeypatch)
    stand_in.become()
    before = stand_in.live_objects
    yield stand_in
    assert not tensorrt_double.errors, tensorrt_double.errors.pop()
    if not request.session.testsfailed:  # a failure's traceback keeps its detectors alive
        gc.collect()
        assert stand_in.live_objects == before
