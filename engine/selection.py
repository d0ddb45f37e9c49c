"""Opens the back end that was asked for, or the best one present."""

from ..errors import EXTRAS, DiffdetError, installed, require
from ..plugins import native
from . import BACKENDS, PRECISIONS, gpu, probe
from .backend import Backend
from .bundle import GRAPHS, PROBE, WEIGHTS, Bundle
from .calibrated import Variant


def _torch_has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _has(extra: str) -> bool:
    return all(map(installed, EXTRAS[extra]))


def _has_tensorrt() -> bool:
    return bool(gpu.gpu_name()) and (installed("tensorrt") or installed("tensorrt_rtx")) and _has("tensorrt")


def best_backend() -> str:
    if _has_tensorrt():
        return "tensorrt"
    return "torch" if gpu.gpu_name() and _has("torch") and _torch_has_gpu() else "onnxruntime"


def runnable() -> dict[str, tuple[str, ...]]:
    """The precisions that each back end can run here."""
    torch = PRECISIONS[: 1 + _torch_has_gpu()] if _has("torch") else ()
    tensorrt = PRECISIONS if _has_tensorrt() else ()
    return {"onnxruntime": ("fp32", "int8"), "torch": torch, "tensorrt": tensorrt, "simulator": ("fp16", "int8")}


def _open_torch(bundle: Bundle, precision: str | None) -> Backend:
    require("the torch back end", "torch")
    from ..models.checkpoint import Checkpoint
    from ..models.inference import prepare
    from .torch_backend import CapturingTorchBackend, TorchBackend

    if precision == "int8":
        raise DiffdetError("the torch back end has no int8; use tensorrt or onnxruntime")
    if precision == "fp16" and not _torch_has_gpu():
        raise DiffdetError("fp16 needs a GPU, and PyTorch finds none; use the precision fp32")
    bundle.read(WEIGHTS)
    model = Checkpoint.read(bundle.path / WEIGHTS).model
    if not _torch_has_gpu():
        return TorchBackend(prepare(model, "cpu", "fp32"))
    precision = precision or "fp16"
    if any(map(Variant(bundle, precision).wide, GRAPHS)):
        raise DiffdetError("parts of this model overflow FP16, and torch cannot spare them; use tensorrt, or fp32")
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
        require("the tensorrt back end", "jetson" if gpu.shares_memory() else "tensorrt")
        from .tensorrt.runner import TensorRtBackend

        return TensorRtBackend(bundle, precision or "fp16")
    if name == "simulator":
        from .simulator import simulate

        variant = Variant(bundle, precision or "fp16")
        return simulate({graph: (variant.graph(graph), variant.wide(graph)) for graph in GRAPHS}, variant.precision)
    if precision == "fp16":
        raise DiffdetError("onnxruntime runs on the CPU, which has no fp16; use fp32, a GPU, or the back end simulator")
    from .onnxruntime_backend import OnnxRuntimeBackend

    variant = Variant(bundle, precision or "fp32")
    return OnnxRuntimeBackend(variant.graph("backbone", cpu=True), variant.graph("head", cpu=True), variant.precision)
