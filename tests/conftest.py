import os
import shutil
from pathlib import Path

import diffdet.engine.backends  # noqa: F401  switches ONNX Runtime's telemetry off before any test imports it
import numpy as np
import pytest
from diffdet.engine.bundle import BUILTIN
from diffdet.engine.cuda import driver
from hypothesis import settings
from support import needs, write_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("DIFFDET_SHARED", Path(__file__).parents[2] / "shared"))


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run the tests over the driver's stand-in, and no others")


def pytest_ignore_collect(collection_path, config):
    """The stand-in would pass for a GPU in every other test of its process."""
    inside = "stand_in" in (collection_path.name, collection_path.parent.name)
    if collection_path.parent.name == "tests" or inside:
        return inside != config.getoption("--stand-in") or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.gpu_name():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared():
    needs(SHARED.is_dir(), f"the reference data in {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def ops(shared):
    return dict(np.load(shared / "parity" / "ops.npz"))


@pytest.fixture
def simulated_kernels(monkeypatch):
    """Makes `models.kernels` run the kernels' source under the simulator, on CPU tensors."""
    from stand_in.libraries import simulate

    monkeypatch.setattr("diffdet.models.kernels._launch", simulate)


@pytest.fixture
def bundle_copy(tmp_path):
    """The built-in bundle, somewhere else and free to damage."""
    return Path(shutil.copytree(BUILTIN, tmp_path / "bundle"))


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory):
    """The built-in bundle, calibrated on simulated scenes. Leave it as it is."""
    from diffdet.cli import main

    home = tmp_path_factory.mktemp("calibrated")
    bundle, images = shutil.copytree(BUILTIN, home / "bundle"), write_dataset(home / "data", 12) / "images"
    assert main(["calibrate", str(bundle), "--images", str(images), "--tolerance", "20"]) == 0
    return Path(bundle)


@pytest.fixture
def calibrated_copy(calibrated, tmp_path):
    return Path(shutil.copytree(calibrated, tmp_path / "bundle"))


@pytest.fixture
def cli(capfd):
    """Run the command line in this process: exit code, stdout, stderr."""
    from diffdet.cli import main

    def run(*arguments):
        capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capfd.readouterr()

    return run
