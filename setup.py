"""Maps the top-level folders into the `diffdet` namespace, and builds the native library if it can."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDERS = ["benchmarks", "calibration", "data", "engine", "export", "geometry", "models", "plugins", "training"]
FOLDERS = [path.parent.as_posix() for folder in FOLDERS for path in sorted(Path(folder).rglob("__init__.py"))]
PACKAGES = {"diffdet": "api", "diffdet.commands": "api/commands"}
PACKAGES |= {"diffdet." + folder.replace("/", "."): folder for folder in FOLDERS}
# JetPack installs the compiler without putting it on PATH.
NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("/usr/local/cuda/bin/nvcc")


class CMakeBuild(build_ext):
    """Builds a plain shared library, not a Python extension."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = [f"-DCMAKE_CUDA_COMPILER={NVCC}", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}"]
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", self.build_temp, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel"], check=True)


native = bool(NVCC) and os.name == "posix" and os.environ.get("DIFFDET_NATIVE") != "0"
setup(
    packages=list(PACKAGES),
    package_dir=PACKAGES,
    package_data={"diffdet": ["py.typed", "builtin/*"]},
    ext_modules=[Extension("diffdet.plugins.libdiffdet_plugins", [])] if native else [],
    include_package_data=False,
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=["cmake>=3.22"] if native else [],
)
