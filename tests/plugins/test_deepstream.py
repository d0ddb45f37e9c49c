"""DeepStream's box parser, the registering of the plugin, and the C++ example, against NVIDIA's own headers.

DEEPSTREAM_ROOT names a folder with `includes/` of github.com/NVIDIA/DeepStream. TensorRT's headers are named as for
test_build.py. No wheel carries either, so without them these tests skip.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from diffdet.geometry import iou
from diffdet.geometry.boxes import to_xyxy

SOURCE = Path(__file__).parents[2]
NAMED = os.pathsep.join(os.environ.get(name, "") for name in ("TENSORRT_ROOT", "TENSORRT_TEST_ROOTS"))
ROOTS = [Path(root) for root in NAMED.split(os.pathsep) if root]
DEEPSTREAM = os.environ.get("DEEPSTREAM_ROOT")

ROWS = np.array(
    [
        [100, 80, 40, 10, 0.9, 1, 0.3],
        [8, 200, 60, 10, 0.8, 0, -1.5],  # before its rotation it would reach beyond the left edge
        [635, 500, 30, 20, 0.7, 0, 1.0],
        [300, 300, 20, 10, 0.6, 2, 0],  # of a class that is not configured
        [300, 300, 20, 10, 0.4, 1, 0],  # below its class's threshold
        [0, 0, 0, 0, 0, 0, 0],
    ]
)
BOXES = ROWS[:3, [0, 1, 2, 3, 6]]

REGISTRY = """
import ctypes, sys, tensorrt_lean as trt
names = lambda: [creator.name for creator in trt.get_plugin_registry().all_creators]
assert "MultiLevelRoiAlign" not in names()
ctypes.CDLL(sys.argv[1])
assert "MultiLevelRoiAlign" in names()
"""

COMPARISON = """
#define main example_main
#include "engine.cpp"
#undef main
int main() {
  const std::vector<float> expected = {50, 40, 30, 10, 0.9, 1, 1.55, 0, 0, 0, 0, 0, 0, 0};
  const float changes[][2] = {{0, 51}, {6, -1.55}, {0, 60}, {4, 0.5}, {4, 0}, {4, NAN}, {5, 0}, {6, 1}, {11, 0.8}};
  for (const auto& [field, value] : changes) {
    std::vector<float> found = expected;
    found[field] = value;
    std::fputs(agree(found, expected, 2, 7) ? "y" : "n", stderr);
  }
}
"""


def run(*command, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def build(folder, deepstream, *targets):
    roots = [root for root in ROOTS if (root / "include/NvOnnxParser.h").exists()]
    if not (DEEPSTREAM and roots and shutil.which("nvcc")):
        pytest.skip("needs nvcc, DEEPSTREAM_ROOT, and TensorRT's headers with NvOnnxParser.h in TENSORRT_ROOT")
    options = [f"-DTENSORRT_ROOT={roots[0]}", f"-DDEEPSTREAM_ROOT={deepstream}", "-DCMAKE_CUDA_ARCHITECTURES=75"]
    run("cmake", "-S", SOURCE, "-B", folder, "-DDIFFDET_TESTS=ON", *options)
    assert "warning" not in run("cmake", "--build", folder, "--target", "deepstream_test", *targets).stderr
    return roots[0]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepstream")
    tensorrt = build(folder, DEEPSTREAM, "diffdet_register")
    return folder, tensorrt


def parse(folder, rows):
    """The parser's objects as rows of left, top, width, height, angle, score and class; or else its complaint."""
    text = " ".join(map(str, rows.ravel()))
    result = subprocess.run(
        [folder / "deepstream_test", str(rows.shape[1])], input=text, capture_output=True, text=True
    )
    return result.stderr if result.returncode else np.array(result.stdout.split(), float).reshape(-1, 7)


def test_oriented_rows_keep_their_rectangles(built):
    objects = parse(built[0], ROWS)
    np.testing.assert_allclose(objects[:, 5:], ROWS[:3, 4:6])
    boxes = np.column_stack([objects[:, :2] + objects[:, 2:4] / 2, objects[:, 2:5]])
    assert iou(boxes, BOXES).diagonal().min() > 0.9999 and objects[:, :2].min() >= 0


def test_upright_rows_and_wrong_outputs(built):
    objects = parse(built[0], np.array([[10, 20, 50, 80, 0.9, 1], [0] * 6]))
    np.testing.assert_allclose(objects, [[10, 20, 40, 60, 0, 0.9, 1]])
    assert "not finite" in parse(built[0], ROWS * np.nan)
    assert "6 or 7 fields" in parse(built[0], ROWS[:, :5])


def test_without_the_field_for_an_angle_objects_are_upright_hulls(built, tmp_path):
    includes = Path(shutil.copytree(next(Path(DEEPSTREAM).glob("**/nvdsinfer.h")).parent, tmp_path / "includes"))
    header = includes / "nvdsinfer.h"
    header.write_text(header.read_text().replace("float rotation_angle;", ""))  # a double of earlier releases
    build(tmp_path / "build", tmp_path)
    objects = parse(tmp_path / "build", ROWS)
    edges = np.hstack([objects[:, :2], objects[:, :2] + objects[:, 2:4]])
    np.testing.assert_allclose(edges, to_xyxy(BOXES).clip(0, [640, 512] * 2), atol=1e-3)


@pytest.mark.parametrize("library", ["libdiffdet_deepstream.so", "libdiffdet_register.so"])
def test_loading_the_library_registers_the_plugin_beside_it(built, tmp_path, library):
    folder, tensorrt = built
    lean = find_spec("tensorrt_lean_libs")
    if not lean:
        pytest.skip("needs tensorrt-lean")
    run("cmake", "--build", folder, "--target", "diffdet_plugins")
    major = re.search(r"MAJOR\w* (\d+)", (tensorrt / "include/NvInferVersion.h").read_text())[1]
    (tmp_path / f"libnvinfer.so.{major}").symlink_to(next(Path(lean.origin).parent.glob("libnvinfer_lean.so*")))
    run(sys.executable, "-c", REGISTRY, folder / library, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)})


@pytest.mark.parametrize("root", ROOTS or [None], ids=str)
def test_the_example_compiles_and_tells_right_outputs_from_wrong(root, tmp_path):
    if root is None or not shutil.which("nvcc"):
        pytest.skip("needs nvcc, and TensorRT's headers in TENSORRT_ROOT")
    source = tmp_path / "comparison.cpp"
    source.write_text(COMPARISON)
    # The example's own `main` needs a GPU. It is compiled, and the linker drops it.
    flags = ["-std=c++17", "-Xcompiler=-Wall,-Wextra,-Werror,-ffunction-sections", "-Xlinker=--gc-sections"]
    run("nvcc", *flags, "-isystem", root / "include", "-I", SOURCE / "examples", source, "-o", tmp_path / "comparison")
    assert run(tmp_path / "comparison").stderr == "yynnnnnnn"
