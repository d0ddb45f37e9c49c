"""Opens the back end that was asked for, or the best one present."""

from ..errors import DiffdetError, installed, require
from ..plugins import native
from . import gpu, probe
from .backend import Backend
from .bundle import GRAPHS, PROBE, WEIGHTS, Bundle

BACKENDS = ("tensorrt", "torch", "onnxruntime")
PRECISIONS = ("fp32", "fp16")
_TORCH = ("torch", "timm", "safetensors")
_TENSORRT = ("pycuda", "cuda")


def _torch_has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def best_backend() -> str:
    if gpu.gpu_name():
        if (installed("tensorrt") or installed("tensorrt_rtx")) and all(map(installed, _TENSORRT)):
            return "tensorrt"
        if all(map(installed, _TORCH)) and _torch_has_gpu():
            return "torch"
    return "onnxruntime"


def _open_torch(bundle: Bundle, precision: str | None) -> Backend:
    require("the torch back end", "torch", *_TORCH)
    from ..models.checkpoint import Checkpoint
    from ..models.inference import prepare
    from .torch_backend import CapturingTorchBackend, TorchBackend

    if precision == "fp16" and not _torch_has_gpu():
        raise DiffdetError("fp16 needs a GPU, and PyTorch finds none; use the precision fp32")
    bundle.read(WEIGHTS)
    model = Checkpoint.read(bundle.path / WEIGHTS).model
    if not _torch_has_gpu():
        return TorchBackend(prepare(model, "cpu", "fp32"))
    precision = precision or "fp16"
    backend = (CapturingTorchBackend if native.is_built() else TorchBackend)(prepare(model, "cuda", precision))
    with backend.active():
        probe.check(
            backend.graphs(probe.SHAPE), bundle.read(PROBE), precision, f"{precision} PyTorch on {backend.device}"
        )
    return backend


def open_backend(bundle: Bundle, name: str, precision: str | None) -> Backend:
    """With no `precision`, a GPU runs FP16 and a CPU FP32."""
    if name not in BACKENDS:
        raise DiffdetError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    if precision not in (None, *PRECISIONS):
        raise DiffdetError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if name == "torch":
        return _open_torch(bundle, precision)
    if name == "tensorrt":
        if not gpu.gpu_name():
            raise DiffdetError("the tensorrt back end needs an NVIDIA GPU, and none was found; use onnxruntime")
        require("the tensorrt back end", "tensorrt", *_TENSORRT)
        from .tensorrt.runner import TensorRtBackend

        return TensorRtBackend(bundle, precision or "fp16")
    if precision == "fp16":
        raise DiffdetError("onnxruntime runs on the CPU, which has no fp16; use fp32, or a GPU back end")
    from .onnxruntime_backend import OnnxRuntimeBackend

    return OnnxRuntimeBackend(*map(bundle.read, GRAPHS.values()))
