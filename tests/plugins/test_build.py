"""Compiling the native library, and its TensorRT plugin.

The plugin is tested against each folder of headers in TENSORRT_ROOT and, separated as in PATH,
TENSORRT_TEST_ROOTS. No wheel carries those headers, so without them these tests skip.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from diffdet.errors import installed
from support import needs

SOURCE = Path(__file__).parents[2]
ROOTS = [
    root
    for name in ("TENSORRT_ROOT", "TENSORRT_TEST_ROOTS")
    for root in os.environ.get(name, "").split(os.pathsep)
    if root
]

REGISTRY = """
import sys, numpy as np, tensorrt_lean as trt
from pathlib import Path
from diffdet.engine.tensorrt.library import Library
from diffdet.plugins import native

native.LIBRARY = Path(sys.argv[1])
library = Library(trt, rtx=False)

for _ in range(2):
    library.load_plugins()
creator = trt.get_plugin_registry().get_creator("MultiLevelRoiAlign", "1", "diffdet")
strides = np.int32([4, 8])
fields = trt.PluginFieldCollection([trt.PluginField("strides", strides, trt.PluginFieldType.INT32)])
assert creator.create_plugin("pool", fields, trt.TensorRTPhase.BUILD) is not None
print(*(field.name for field in creator.field_names))
"""


def run(*command):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def compile_into(folder, *options):
    needs(shutil.which("nvcc"), "nvcc")
    run("cmake", "-S", SOURCE, "-B", folder, *options)
    return run("cmake", "--build", folder, "--parallel", 2)


def test_kernels_compile_for_orin_and_hopper_without_spills(tmp_path):
    report = compile_into(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=87;90", "-DCMAKE_CUDA_FLAGS=-Xptxas=-v")
    for architecture in ("sm_87", "sm_90"):
        assert re.search(f"roi_align_kernel.* for '{architecture}'", report)
        assert re.search(f"sweep_kernel.* for '{architecture}'", report)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


@pytest.fixture(scope="module", params=ROOTS or [None])
def plugin_build(request, tmp_path_factory):
    if request.param is None:
        pytest.skip("needs TensorRT's headers; set TENSORRT_ROOT")
    folder = tmp_path_factory.mktemp("plugin")
    compile_into(folder, f"-DTENSORRT_ROOT={request.param}", "-DDIFFDET_TESTS=ON", "-DCMAKE_CUDA_ARCHITECTURES=75")
    return folder


def test_shapes_formats_serialisation_and_enqueue(plugin_build):
    assert " 0 failures" in run(plugin_build / "plugin_test")


def test_the_real_registry_loads_the_plugin(plugin_build):
    needs(installed("tensorrt_lean"), "tensorrt-lean")
    output = run(sys.executable, "-c", REGISTRY, plugin_build / "libdiffdet_plugins.so")
    assert "strides bins samples orientations finest" in output


@pytest.mark.parametrize(("chip", "architecture"), [("tegra234", 87), ("tegra264", 110)])
def test_a_jetsons_architecture_comes_from_its_device_tree(tmp_path, monkeypatch, chip, architecture):
    needs(shutil.which("nvcc"), "nvcc")
    monkeypatch.delenv("CUDAARCHS", raising=False)
    (tree := tmp_path / "compatible").write_bytes(f"nvidia,p3767-0005\0nvidia,{chip}\0".encode())
    report = run("cmake", "-S", SOURCE, "-B", tmp_path / "build", f"-DDIFFDET_DEVICE_TREE={tree}")
    assert f"CUDA architectures: {architecture}\n" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", sorted([*SOURCE.glob("plugins/*.cu"), *SOURCE.glob("plugins/*.cpp")]), ids=lambda path: path.name
)
def test_sources_compile_for_aarch64(tmp_path, source):
    if not (compiler := shutil.which("aarch64-linux-gnu-g++")) or not ROOTS:
        pytest.skip("needs aarch64-linux-gnu-g++, and TensorRT's headers in TENSORRT_ROOT")
    flags = ["-std=c++17", "-arch=sm_87", "-DDIFFDET_TENSORRT", f"-I{ROOTS[0]}/include", "-ccbin", compiler]
    run("nvcc", *flags, "-target-dir", "x86_64-linux", "-c", source, "-o", tmp_path / "out.o")
    assert (tmp_path / "out.o").read_bytes()[18] == 183  # ELF's number for AArch64
