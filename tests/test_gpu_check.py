"""`make gpu-check` must work on a machine where diffdet is not installed, nor all that it depends on."""

import os
import subprocess
import sys

import gpu_check
from diffdet.cli import build_parser

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["av", "polygraphy", "pycocotools", "onnxsim", "rasterio", "shapely"]))
import diffdet, numpy, pytest
from diffdet.benchmarks import bench, jobs, kernels, peer_timing, peers
from diffdet.diagnostics import verify
assert diffdet.__file__.startswith(sys.argv[1]), diffdet.__file__
assert len(diffdet.Detector(backend="onnxruntime")(numpy.zeros((32, 32), "uint8"), score=0))
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", "-m", "gpu", *sys.argv[2:]]))
"""


COMMANDS = [command for group in gpu_check.GROUPS for command in group.parts.values() if command]


def test_the_benchmarks_use_options_that_exist():
    benchmarks = [command[command.index("bench") :] for command in COMMANDS if "bench" in command]
    assert benchmarks
    for arguments in benchmarks:
        assert build_parser().parse_args(arguments).backend in ("torch", "tensorrt")


def test_the_gpu_tests_load_from_a_bare_tree(tmp_path):
    gpu_check.link_package(tmp_path)
    files = {word for command in COMMANDS for word in command if word.endswith(".py")}
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, tmp_path, *files],
        cwd=gpu_check.ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(files) == 4 and all(f"{file}::" in run.stdout for file in files)
