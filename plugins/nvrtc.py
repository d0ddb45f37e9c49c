"""Compiles the kernels' sources for one GPU with NVRTC, and keeps the results in the user's cache."""

import hashlib
from pathlib import Path

from cuda.bindings import nvrtc

from ..data.cache import cached
from ..errors import DiffdetError, first_line, install_command

_FOLDER = Path(__file__).parent


def _call(function: str, *arguments: object) -> list:
    """Call NVRTC, and return the call's results without its status."""
    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function} failed: {status.name}")
    return results


def _target(capability: int) -> str:
    """Return NVRTC's `-arch`: machine code for a GPU that it knows, and for a newer one PTX, for the driver."""
    (known,) = _call("nvrtcGetSupportedArchs")
    if capability in known:
        return f"sm_{capability}"
    return f"compute_{max(arch for arch in known if arch < capability)}"


def unavailable_reason(capability: int, driver_major: int) -> str | None:
    """Return why the installed NVRTC cannot compile for this GPU and driver, with the remedy, or None if it can.

    `capability` is 87 for compute capability 8.7, and `driver_major` the newest CUDA version that the driver supports.
    """
    extra = "cuda12" if driver_major < 13 or capability < 75 else "cuda13"  # CUDA 13 supports nothing before Turing
    remedy = f"run: {install_command(extra)}"
    try:
        major, _ = _call("nvrtcVersion")
    except (OSError, RuntimeError) as error:  # cuda-bindings loads the library at its first call
        return f"NVRTC cannot be loaded ({first_line(error)}); {remedy}"
    if major > driver_major:
        return f"NVRTC is from CUDA {major}, and the driver supports only CUDA {driver_major}; {remedy}"
    (known,) = _call("nvrtcGetSupportedArchs")
    if capability < min(known):
        return f"NVRTC {major} cannot compile for compute capability {capability / 10}; {remedy}"
    return None


def _compile(name: str, source: bytes, headers: dict[bytes, bytes], target: str) -> bytes:
    (program,) = _call("nvrtcCreateProgram", source, name.encode(), len(headers), list(headers.values()), list(headers))
    try:
        options = [b"-std=c++17", f"-arch={target}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _read(program, "ProgramLog").decode(errors="replace")
            raise DiffdetError(f"NVRTC could not compile {name} for {target} ({log.splitlines()[0]}); report this")
        return _read(program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: object, part: str) -> bytes:
    """Return a compiled program's "CUBIN", "PTX" or "ProgramLog"."""
    (size,) = _call(f"nvrtcGet{part}Size", program)
    content = bytearray(size)
    _call(f"nvrtcGet{part}", program, content)
    return bytes(content)


def compiled(name: str, capability: int) -> bytes:
    """Return the source file `name`, compiled for a compute capability such as 87. The result is cached on disk."""
    source = (_FOLDER / name).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(_FOLDER.glob("*.*h"))}  # .h and .cuh
    target = _target(capability)
    key = hashlib.sha256(repr((source, headers, target, _call("nvrtcVersion"))).encode()).hexdigest()
    return cached(f"kernels/{name}-{target}-{key[:16]}", lambda: _compile(name, source, headers, target))
