"""The light install: from an sdist, through a wheel, into a clean environment."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from support import write_dataset

ROOT = Path(__file__).parents[1]


def test_a_wheel_works_from_another_folder_without_torch(tmp_path):
    environment = {**os.environ, "DIFFDET_NATIVE": "0", "PYTHONPATH": ""}

    def run(*command):
        result = subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    shutil.rmtree(tmp_path / "source")
    (wheel,), home = tmp_path.glob("dist/*-py3-none-any.whl"), tmp_path / "light"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-compile", wheel)
    assert sum(path.stat().st_size for path in home.rglob("*") if path.is_file() and not path.is_symlink()) < 650e6
    assert not list(home.glob("lib/*/site-packages/torch*"))

    (requires,) = (r for r in Distribution.at(next(home.glob("lib/*/*/diffdet-*-info"))).requires if "opencv" in r)
    kernels = "5.15.148-tegra", "6.8.0-generic"
    assert [Requirement(requires).marker.evaluate({"platform_release": name}) for name in kernels] == [False, True]

    assert "11 of 11 ships" in run(home / "bin/diffdet", "demo")
    assert (tmp_path / "demo" / "report.html").exists()
    assert "INT8" in run(
        home / "bin/diffdet", "calibrate", "--images", write_dataset(tmp_path / "set", 8, 128) / "images"
    )
    assert "frame" in run(home / "bin/diffdet", "bench", "--precision", "int8", "--size", 64, "--seconds", 0)
    assert "run: pip install 'diffdet[export]'" in run(home / "bin/diffdet", "doctor")
    shutil.rmtree(home)
