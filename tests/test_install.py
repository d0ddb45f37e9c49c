"""The light install: from an sdist, through a wheel, into a clean environment."""

import functools
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
from diffdet.diagnostics import doctor
from diffdet.plugins import plugin
from diffdet.plugins.kernels import SOURCES
from packaging.requirements import Requirement
from support import write_dataset

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.xdist_group("install")


def run(folder, *command, **variables):
    environment = {**os.environ, "DIFFDET_NATIVE": "0", "PYTHONPATH": "", **variables}
    result = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_source(folder):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


COMPILE_KERNELS = """
from diffdet.plugins import kernels, nvrtc
for source in kernels.SOURCES:
    for capability in (75, 87, 90, 120):
        print(nvrtc.compiled(source, capability)[1:4].decode())
"""


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """A clean environment with the wheel in it."""
    folder = tmp_path_factory.mktemp("install")
    run(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy_source(folder))
    shutil.rmtree(folder / "source")
    (wheel,), home = folder.glob("dist/*-py3-none-any.whl"), folder / "light"
    run(folder, sys.executable, "-m", "venv", "--without-pip", home)
    install = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-compile"]
    run(folder, *install, wheel, PATH="")
    yield SimpleNamespace(home=home, wheel=wheel, install=install)
    shutil.rmtree(home)


def test_a_wheel_works_from_another_folder_without_torch(light, tmp_path):
    home, run_here = light.home, functools.partial(run, tmp_path)
    assert sum(path.stat().st_size for path in home.rglob("*") if path.is_file() and not path.is_symlink()) < 650e6
    assert not list(home.glob("lib/*/site-packages/torch*"))

    (requires,) = (r for r in Distribution.at(next(home.glob("lib/*/*/diffdet-*-info"))).requires if "opencv" in r)
    kernels = "5.15.148-tegra", "6.8.0-generic"
    assert [Requirement(requires).marker.evaluate({"platform_release": name}) for name in kernels] == [False, True]

    assert "11 of 11 ships" in run_here(home / "bin/diffdet", "demo")
    assert (tmp_path / "demo" / "report.html").exists() and (tmp_path / "demo" / "steps.gif").exists()
    assert "INT8" in run_here(
        home / "bin/diffdet", "calibrate", "--images", write_dataset(tmp_path / "set", 8, 128) / "images"
    )
    assert "frame" in run_here(home / "bin/diffdet", "bench", "--precision", "int8", "--size", 64, "--seconds", 0)
    assert "run: pip install 'diffdet[export]'" in run_here(home / "bin/diffdet", "doctor")


def test_the_rtx_extra_builds_cut_engines_and_every_kernel_with_no_compiler(light, tmp_path):
    """It adds to the environment, so it comes after the test of its size."""
    bare = functools.partial(run, tmp_path, PATH="", CUDA_HOME="", CUDA_PATH="", LD_LIBRARY_PATH="")
    bare(*light.install, f"{light.wheel}[tensorrt-rtx]")
    assert not list(light.home.glob("lib/*/site-packages/pycuda*"))
    report = bare(light.home / "bin/diffdet", "build")
    assert "TensorRT-RTX" in report and "pooling by kernel" in report and "head3-fp16" in report
    assert bare(light.home / "bin/python", "-c", COMPILE_KERNELS).split() == ["ELF"] * 4 * len(SOURCES)


def test_a_plugin_that_fails_to_build_stops_no_install_and_doctor_says_why(tmp_path, monkeypatch):
    (tmp_path / "tensorrt/include").mkdir(parents=True)
    (tmp_path / "tensorrt/include/NvInferRuntime.h").write_text("#error these headers are damaged\n")
    build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", "dist", copy_source(tmp_path)]
    run(tmp_path, *build, DIFFDET_NATIVE="1", TENSORRT_ROOT=str(tmp_path / "tensorrt"), CUDAARCHS="75")
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        log = Path(wheel.extract("diffdet/plugins/plugin-build.log", tmp_path))
    monkeypatch.setattr(plugin, "FAILURE_LOG", log)
    monkeypatch.setattr(plugin, "tensorrt_major", lambda: None)
    finding = doctor._plugin(None, jetson=False)
    assert not finding.works and "its build failed" in finding.detail
    assert "these headers are damaged" in finding.detail or not shutil.which("nvcc")
