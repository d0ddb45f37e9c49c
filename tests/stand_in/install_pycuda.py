"""Builds the real pycuda for the tests over the stand-in, on a machine that has no driver to link it against.

It goes into a folder of its own in the environment, which only those tests put on their path.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(sys.prefix, "pycuda-for-stand-in")


def cuda_headers():
    """Those of the wheels nvidia-cuda-runtime and nvidia-cuda-profiler-api, which the dev extra installs."""
    (nvidia,) = set(find_spec("nvidia").submodule_search_locations)
    return next(Path(nvidia).glob("*/include/cuda.h")).parent


def install():
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*pip, "download", "--no-deps", "--no-build-isolation", "-d", scratch, "pycuda"], check=True)
        (archive,) = Path(scratch).iterdir()
        shutil.unpack_archive(archive, scratch)
        (source,) = Path(scratch).glob("pycuda-*/setup.py")
        settings = {
            "CUDA_ROOT": str(cuda_headers().parent),
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIBNAME": [],  # the stand-in is loaded first, and supplies the symbols
            "CXXFLAGS": ["-O0", "-g0", "-w"],  # compiles in a third of the time
        }
        source.with_name("siteconf.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
        subprocess.run(
            [*pip, "install", "--no-build-isolation", "--upgrade", "--target", FOLDER, source.parent], check=True
        )


if __name__ == "__main__":
    install()
