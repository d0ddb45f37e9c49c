"""Times a detector and its peers in turns, each from a decoded image on the host to detections on the host."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.results import Detections
from ..engine.backends.interface import Backend
from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.backends.selection import runnable
from ..engine.bundle import Bundle, Variant
from ..engine.detector import Detector, sampler_for
from ..engine.graphs.plan import STANDARD
from ..engine.postprocess import to_detections
from ..engine.sampling import Job, Sampler
from ..engine.settings import Settings
from ..errors import install_command
from .latency import Report
from .timing import measure_in_turns

STYLES = {
    "eager": "PyTorch eager",
    "torchvision": "torch.compile, torchvision's RoIAlign",
    "gather": "torch.compile, pooling by gather",
}


class Entrant(NamedTuple):
    name: str
    precision: str
    frame: Callable[[], Detections]
    is_peer: bool = True  # and not diffdet on another back end


class InRunner:
    """A peer that brings only the graphs, and shares our resizing, sampling loop and NMS."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.sampler: Sampler = sampler_for(backend)
        self._settings = settings

    def __call__(self, image: np.ndarray) -> Detections:
        (rows,) = self.sampler.start(Job([image], self._settings)).wait()
        return to_detections(rows, image.shape, self._settings)


def plain_openvino(bundle: Bundle, precision: str) -> Backend:
    """OpenVINO on the stored graphs, at fixed shapes. In BF16 it chooses what to round, coordinates included."""
    from ..engine.backends.openvino import Compiled, stored_graphs
    from ..engine.graphs.editing import parse
    from ..engine.graphs.openvino import inlined

    graphs = stored_graphs(Variant(bundle, "int8" if precision == "int8" else "fp32"))
    hint = "bf16" if precision == "bf16" else "f32"
    backbone, head = (Compiled(inlined(parse(graphs[name])), hint, share_outputs=True) for name in ("backbone", "head"))
    # The steps' results must outlive the next step. The maps, which are far larger, need no copy.
    return OnnxRuntimeBackend(backbone, lambda inputs: {k: v.copy() for k, v in head(inputs).items()}, precision)


def _torch_has_bf16() -> bool:
    import torch

    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Comparison:
    """`detector` was opened from `model`, and every entrant detects in `image` under these `options`."""

    def __init__(self, model: Path | None, detector: Detector, image: np.ndarray, options: dict[str, Any]) -> None:
        self._model, self._detector, self._image, self._options = model, detector, image, options
        self._bundle, self._settings = Bundle.open(model), detector.settings(**options)
        self._on_gpu = detector.device != "CPU"
        self._opened = ExitStack()
        self._absent: dict[str, str] = {}

    def _in_our_runner(self, name: str, backend: Backend) -> Entrant:
        peer = InRunner(backend, self._settings)
        self._opened.callback(peer.sampler.close)
        return Entrant(name, backend.precision, partial(peer, self._image))

    def _offered(self, backend: str, precisions: Collection[str]) -> list[str]:
        calibrated = Variant(self._bundle, "int8").folder is not None
        return [own for own in runnable()[backend] if own in precisions and (own != "int8" or calibrated)]

    def _torch(self, compiled: bool, precisions: Collection[str]) -> Iterator[Entrant]:
        name = "torch.compile" if compiled else STYLES["eager"]
        if not runnable()["torch"]:
            self._absent[name] = f"run: {install_command('torch')}"
            return
        if compiled and not self._on_gpu and not shutil.which(os.environ.get("CXX", "c++")):
            self._absent[name] = "it needs a C++ compiler"
            return
        from .peers import torch_peer

        if self._on_gpu:
            device, offered = "cuda", [self._detector.precision.replace("int8", "fp16")]
            styles = ["torchvision", "gather"] if compiled else ["eager"]
        else:
            device, styles = "cpu", ["gather" if compiled else "eager"]  # torchvision's RoIAlign has one thread
            offered = [own for own in precisions if own == "fp32" or (own == "bf16" and compiled and _torch_has_bf16())]
        for precision in offered:
            for style in styles:
                frame = partial(torch_peer(self._bundle, self._settings, device, precision, style), self._image)
                if self._on_gpu:
                    for _ in range(3):  # torch.compile compiles, warms up and records in turn
                        frame()
                yield Entrant(STYLES[style], precision, frame)

    def _openvino(self, precisions: Collection[str]) -> Iterator[Entrant]:
        if not runnable()["openvino"]:
            self._absent["OpenVINO"] = f"run: {install_command('openvino')}"
        for precision in self._offered("openvino", precisions):
            yield self._in_our_runner("OpenVINO", plain_openvino(self._bundle, precision))

    def _other_backend(self) -> Iterator[Entrant]:
        ours = self._detector
        for backend in ("onnxruntime", "openvino"):
            if backend != ours.backend and self._offered(backend, [ours.precision]):
                other = self._opened.enter_context(Detector(self._model, backend, ours.precision))
                frame = partial(other, self._image, **self._options)
                yield Entrant(f"diffdet --backend {backend}", ours.precision, frame, is_peer=False)

    def _entrants(self, kinds: Collection[str], precisions: Collection[str]) -> Iterator[Entrant]:
        if "diffdet" in kinds and not self._on_gpu:
            yield from self._other_backend()
        if "eager" in kinds:
            yield from self._torch(False, precisions)
        if "compile" in kinds:
            yield from self._torch(True, precisions)
        if "openvino" in kinds and not self._on_gpu:
            yield from self._openvino(precisions)
        if "tensorrt" in kinds and self._detector.backend == "tensorrt":
            from ..engine.backends.tensorrt.runner import TensorRtBackend

            backend = TensorRtBackend(self._bundle, self._detector.precision, STANDARD)
            yield self._in_our_runner("TensorRT, standard operators", backend)

    def add_to(self, report: Report, kinds: Collection[str], precisions: Collection[str], seconds: float) -> None:
        """Time the peers of these `kinds` that run on the detector's device. The frame is timed again among them."""
        with self._opened:
            entrants = list(self._entrants(kinds, precisions))
            ours = partial(self._detector, self._image, **self._options)
            report.frame, *timings = measure_in_turns([ours, *(entrant.frame for entrant in entrants)], seconds)
        rivals = {}
        for entrant, timing in zip(entrants, timings, strict=True):
            same = entrant.precision == self._detector.precision
            name = entrant.name if same else f"{entrant.name}, {entrant.precision}"
            (report.peers if entrant.is_peer else report.other_backends)[name] = timing
            if same and entrant.is_peer:
                rivals[name] = timing.median
        report.fastest_peer = min(rivals, key=rivals.__getitem__, default=None)
        report.absent_peers = self._absent
