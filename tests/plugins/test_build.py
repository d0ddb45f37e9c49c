"""Compiling the kernels with nvcc, and the TensorRT plugin.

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
from diffdet.plugins.kernels import SOURCES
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
from diffdet.engine.backends.tensorrt.library import Library
from diffdet.plugins import plugin

plugin.LIBRARY = Path(sys.argv[1])
library = Library(trt, rtx=False)

for _ in range(2):
    library.load_plugin()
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


@pytest.mark.parametrize("source", SOURCES)
def test_kernels_compile_for_orin_and_hopper_without_spills(tmp_path, source):
    needs(shutil.which("nvcc"), "nvcc")
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (87, 90)]
    report = run(
        "nvcc", "-std=c++17", "-fatbin", *targets, "-Xptxas=-v", SOURCE / "plugins" / source, "-o", tmp_path / "a"
    )
    assert "for 'sm_87'" in report and "for 'sm_90'" in report
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0) <= 48 << 10  # what Turing and Orin give


def test_cmake_compiles_the_plugins_kernel_for_turing_to_blackwell(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    report = compile_into(tmp_path, "-DCMAKE_CUDA_FLAGS=-Xptxas=-v", f"-DDIFFDET_DEVICE_TREE={tmp_path / 'none'}")
    assert set(re.findall(r"roi_align_half_fields' for 'sm_(\d+)'", report)) == {"75", "80", "87", "90", "100", "120"}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["12.0", "12.6"])
def test_the_plugin_builds_with_older_compilers(tmp_path, version):
    if not shutil.which("micromamba") or not ROOTS:
        pytest.skip("needs micromamba, to install nvcc, and TensorRT's headers in TENSORRT_ROOT")
    packages = [f"cuda-version={version}", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static"]
    run("micromamba", "create", "-y", "-p", tmp_path / "cuda", "-c", "conda-forge", *packages)
    options = [f"-DCMAKE_CUDA_COMPILER={tmp_path / 'cuda/bin/nvcc'}", "-DCMAKE_CUDA_ARCHITECTURES=87"]
    report = run("cmake", "-S", SOURCE, "-B", tmp_path / "build", f"-DTENSORRT_ROOT={ROOTS[0]}", *options)
    run("cmake", "--build", tmp_path / "build")
    assert f"NVIDIA {version}" in report and (tmp_path / "build/libdiffdet_plugins.so").exists()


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
    assert "strides bins samples orientations finest dynamic" in output


@pytest.mark.parametrize(("chip", "architecture"), [("tegra234", 87), ("tegra264", 110)])
def test_a_jetsons_architecture_comes_from_its_device_tree(tmp_path, monkeypatch, chip, architecture):
    needs(shutil.which("nvcc"), "nvcc")
    monkeypatch.delenv("CUDAARCHS", raising=False)
    tree = tmp_path / "compatible"
    tree.write_bytes(f"nvidia,p3767-0005\0nvidia,{chip}\0".encode())
    report = run("cmake", "-S", SOURCE, "-B", tmp_path / "build", f"-DDIFFDET_DEVICE_TREE={tree}")
    assert f"CUDA architectures: {architecture}\n" in report


@pytest.mark.slow
@pytest.mark.parametrize("source", sorted(SOURCE.glob("plugins/roi_align_*.c*")), ids=lambda path: path.name)
def test_sources_compile_for_aarch64(tmp_path, source):
    compiler = shutil.which("aarch64-linux-gnu-g++")
    if not compiler or not ROOTS:
        pytest.skip("needs aarch64-linux-gnu-g++, and TensorRT's headers in TENSORRT_ROOT")
    flags = ["-std=c++17", "-arch=sm_87", f"-I{ROOTS[0]}/include", "-ccbin", compiler]
    run("nvcc", *flags, "-target-dir", "x86_64-linux", "-c", source, "-o", tmp_path / "out.o")
    assert (tmp_path / "out.o").read_bytes()[18] == 183  # ELF's number for AArch64
