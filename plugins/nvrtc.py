"""Compiles the kernels' sources for one GPU with NVRTC, and keeps the results in the user's cache."""

import hashlib
from pathlib import Path

from cuda.bindings import nvrtc

from ..data.cache import cached
from ..errors import DiffdetError, first_line, install_command

_FOLDER = Path(__file__).parent


def _call(function: str, *arguments: object) -> list:
    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function} failed: {status.name}")
    return results


def _target(capability: int) -> str:
    """Machine code for a GPU that NVRTC knows. For a newer one, PTX, which its driver compiles."""
    (known,) = _call("nvrtcGetSupportedArchs")
    if capability in known:
        return f"sm_{capability}"
    return f"compute_{max(arch for arch in known if arch < capability)}"


def obstacle(capability: int, driver_major: int) -> str | None:
    """Why the installed NVRTC cannot serve a GPU such as 87 under this driver, with the remedy; None if it can."""
    remedy = f"run: {install_command('cuda12' if driver_major < 13 or capability < 75 else 'cuda13')}"
    try:
        major, _ = _call("nvrtcVersion")
    except (OSError, RuntimeError) as error:  # cuda-bindings loads the library at its first call
        return f"NVRTC cannot be loaded ({first_line(error)}); {remedy}"
    if major > driver_major:
        return f"NVRTC is of CUDA {major}, and the driver serves only CUDA {driver_major}; {remedy}"
    if capability < min(_call("nvrtcGetSupportedArchs")[0]):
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
    (size,) = _call(f"nvrtcGet{part}Size", program)
    content = bytearray(size)
    _call(f"nvrtcGet{part}", program, content)
    return bytes(content)


def compiled(name: str, capability: int) -> bytes:
    """The source file `name` as a module that the driver loads on a GPU of this compute capability, such as 87."""
    source = (_FOLDER / name).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(_FOLDER.glob("*.*h"))}
    target = _target(capability)
    key = hashlib.sha256(repr((source, headers, target, _call("nvrtcVersion"))).encode()).hexdigest()
    return cached(f"kernels/{name}-{target}-{key[:16]}", lambda: _compile(name, source, headers, target))
