"""Maps the top-level folders into the `diffdet` namespace, and builds the TensorRT plugin where its headers are."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

FOLDERS = "benchmarks calibration data diagnostics engine export geometry models plugins training".split()  # noqa: SIM905
FOLDERS = [path.parent.as_posix() for folder in FOLDERS for path in sorted(Path(folder).rglob("__init__.py"))]
PACKAGES = {"diffdet": "api", "diffdet.commands": "api/commands"}
PACKAGES |= {"diffdet." + folder.replace("/", "."): folder for folder in FOLDERS}
FAILURE_LOG = "plugin-build.log"


def wants_plugin() -> bool:
    """JetPack and NVIDIA's Debian packages put the headers on the system. No wheel has them."""
    on_system = any(Path("/usr/include").glob("*/NvInferRuntime.h")) or Path("/usr/include/NvInferRuntime.h").exists()
    has_headers = on_system or bool(os.environ.get("TENSORRT_ROOT"))
    return has_headers and os.name == "posix" and os.environ.get("DIFFDET_NATIVE") != "0"


def build_plugin(folder: Path) -> None:
    """The kernel runs without the plugin too, so a failure only leaves a log, which `diffdet doctor` reads."""
    # JetPack installs the compiler without putting it on PATH.
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) or "/usr/local/cuda/bin/nvcc"
    options = [f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}"]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for arguments in (["-S", ".", "-B", scratch, *options], ["--build", scratch, "--parallel"]):
                subprocess.check_output(["cmake", *arguments], stderr=subprocess.STDOUT, text=True)
        except subprocess.CalledProcessError as error:
            (folder / FAILURE_LOG).write_text(error.output)
        except OSError as error:
            (folder / FAILURE_LOG).write_text(f"error: cannot run cmake: {error}\n")


class BuildWithPlugin(build_py):
    def run(self) -> None:
        super().run()
        folder = Path("plugins") if self.editable_mode else Path(self.build_lib, "diffdet", "plugins")
        for stale in (*folder.glob("libdiffdet_*.so"), folder / FAILURE_LOG):
            stale.unlink(missing_ok=True)
        if wants_plugin():
            build_plugin(folder.resolve())


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        """Tags the wheel with its platform."""
        return wants_plugin()


setup(
    packages=list(PACKAGES),
    package_dir=PACKAGES,
    package_data={"diffdet": ["py.typed", "builtin/*"], "diffdet.plugins": ["*.cu", "*.cuh", "*.h"]},
    include_package_data=False,
    cmdclass={"build_py": BuildWithPlugin},
    distclass=PlatformDistribution,
    setup_requires=["cmake>=3.22"] if wants_plugin() else [],
)
