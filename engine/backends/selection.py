"""Opens the back end that was asked for, or the best one that can run."""

import logging
from contextlib import ExitStack

from ...errors import DiffdetError, install_command, installed, missing_modules, require
from .. import BACKENDS, ENGINE_PRECISIONS, PRECISIONS
from ..bundle import Bundle, BundleAtPrecision
from ..cuda import driver
from ..graphs.cpu import for_cpu
from .interface import Backend
from .tensorrt import library as tensorrt

log = logging.getLogger(__name__)


def _has_torch() -> bool:
    return not missing_modules("torch")


def _torch_has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def best_backend() -> str:
    """Return "tensorrt" if it can run, then "torch" if PyTorch has a GPU, and otherwise "onnxruntime"."""
    if not driver.first_gpu():
        return "onnxruntime"
    reason = tensorrt.unavailable_reason()
    if not reason:
        return "tensorrt"
    best = "torch" if _has_torch() and _torch_has_gpu() else "onnxruntime"
    if tensorrt.is_installed():
        log.warning("using the back end %s, since %s", best, reason)
    return best


def default_backend(bundle: Bundle) -> str:
    """Return the best back end that can run this bundle."""
    if bundle.manifest.has_graphs:
        return best_backend()
    log.info("using the back end torch, since the model has not been exported")
    return "torch"


def runnable() -> dict[str, tuple[str, ...]]:
    """Return the precisions that each back end can run on this machine."""
    offered: dict[str, tuple[str, ...]] = {
        "onnxruntime": ("fp32", "int8"),
        "openvino": (),
        "torch": (),
        "tensorrt": (),
        "simulator": ("fp16", "int8"),
    }
    if installed("openvino"):
        from .openvino import has_bf16

        offered["openvino"] = ("fp32", "bf16", "int8") if has_bf16() else ("fp32", "int8")
    if _has_torch():
        offered["torch"] = ("fp32", "fp16") if _torch_has_gpu() else ("fp32",)
    if not tensorrt.unavailable_reason():
        offered["tensorrt"] = ENGINE_PRECISIONS
    return offered


def _open_torch(bundle: Bundle, precision: str | None) -> Backend:
    """Open the PyTorch model: on the GPU if there is one, where it must pass the probe, or else on the CPU."""
    require("the torch back end", "torch")
    from ...models.inference import prepare
    from .torch import TorchBackend

    if precision == "int8" and not bundle.manifest.has_graphs:
        raise bundle.needs_export(bundle.path, "int8")
    if precision == "int8":
        raise DiffdetError("the torch back end has no int8; use tensorrt or onnxruntime")
    if precision == "fp16" and not _torch_has_gpu():
        raise DiffdetError("fp16 needs a GPU, and PyTorch finds none; use the precision fp32")
    model = bundle.model()
    gpu = driver.first_gpu()
    if not gpu or not _torch_has_gpu():
        return TorchBackend(prepare(model, "cpu", "fp32"))
    precision = precision or "fp16"
    if any(BundleAtPrecision(bundle, precision).fp32_tensors.values()):
        raise DiffdetError("parts of this model overflow FP16, which only tensorrt avoids; use tensorrt, or fp32")
    backend = TorchBackend(prepare(model, "cuda", precision))
    if reason := driver.why_no_kernels(gpu):
        log.warning("running PyTorch's own operators, which is slower, since %s", reason)
    else:
        backend.use_kernels()
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        with backend.active():
            backend.check(bundle)
        on_failure.pop_all()
    return backend


def open_backend(bundle: Bundle, name: str, precision: str | None) -> Backend:
    """Load a bundle on the back end of this name. With no `precision`, a GPU runs FP16 and a CPU FP32."""
    if name not in BACKENDS:
        raise DiffdetError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    if precision not in (None, *PRECISIONS):
        raise DiffdetError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if precision == "bf16" and name != "openvino":
        raise DiffdetError(f"the back end {name} has no bf16; use the back end openvino, or another precision")
    if name == "torch":
        return _open_torch(bundle, precision)
    if not bundle.manifest.has_graphs:
        raise bundle.needs_export(bundle.path, f"the back end {name}")
    if name == "tensorrt":
        if reason := tensorrt.unavailable_reason():
            raise DiffdetError(reason)
        from .tensorrt.runner import TensorRtBackend

        return TensorRtBackend(bundle, precision or "fp16")
    if name == "simulator":
        from .simulator import simulate

        variant = BundleAtPrecision(bundle, precision or "fp16")
        return simulate(variant.graphs(), variant.precision, variant.fp32_tensors)
    if precision == "fp16":
        raise DiffdetError(f"{name} runs on the CPU, which has no fp16; use fp32, a GPU, or the back end simulator")
    if name == "openvino":
        if not installed("openvino"):
            raise DiffdetError(f"the openvino back end needs openvino; run: {install_command('openvino')}")
        from .openvino import open_openvino

        return open_openvino(bundle, precision or "fp32")
    from .onnxruntime import OnnxRuntimeBackend

    variant = BundleAtPrecision(bundle, precision or "fp32")
    return OnnxRuntimeBackend.of(for_cpu(variant.graphs(cpu=True), keep=True), variant.precision)
