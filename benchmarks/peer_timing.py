"""Times a detector interleaved with its peers, which are other ways to run the same model.

Each is timed from a decoded image on the host to detections on the host.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.results import Detections
from ..engine.backends.interface import Backend
from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.backends.selection import runnable
from ..engine.bundle import Bundle, BundleAtPrecision
from ..engine.detector import Detector, sampler_for
from ..engine.graphs.plan import STANDARD
from ..engine.postprocess import to_detections
from ..engine.sampling import Job, Sampler
from ..engine.settings import Options, Settings
from ..errors import install_command
from .latency import Report
from .timing import measure_interleaved

STYLES = {
    "eager": "PyTorch eager",
    "torchvision": "torch.compile, torchvision's RoIAlign",
    "gather": "torch.compile, pooling by gather",
}
"""The styles of `peers.TorchPeer`, and their names in the table."""


class Candidate(NamedTuple):
    """One way to run the model that is timed beside the detector."""

    name: str
    precision: str
    frame: Callable[[], Detections]
    is_peer: bool = True  # False for diffdet itself on another back end


class BackendPeer:
    """A peer that replaces only the back end, and uses diffdet's resizing, sampling loop and NMS."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.sampler: Sampler = sampler_for(backend)
        self._settings = settings

    def __call__(self, image: np.ndarray) -> Detections:
        (rows,) = self.sampler.start(Job([image], self._settings)).wait()
        return to_detections(rows, image.shape, self._settings)


def plain_openvino(bundle: Bundle, precision: str) -> Backend:
    """Return a back end that runs the stored graphs on OpenVINO, with static shapes and none of diffdet's rewrites.

    In BF16, OpenVINO chooses what to round, and that includes the coordinates.
    """
    from ..engine.backends.openvino import Compiled, stored_graphs
    from ..engine.graphs.editing import parse
    from ..engine.graphs.openvino import serialise_inlined

    graphs = stored_graphs(BundleAtPrecision(bundle, "int8" if precision == "int8" else "fp32"))
    hint = "bf16" if precision == "bf16" else "f32"
    # A step's results must outlive the next step, so they are copied. The far larger feature maps need no copy.
    backbone = Compiled(serialise_inlined(parse(graphs["backbone"])), hint, share_outputs=True)
    head = Compiled(serialise_inlined(parse(graphs["head"])), hint, share_outputs=False)
    return OnnxRuntimeBackend(backbone, head, precision)


def _torch_has_bf16() -> bool:
    import torch

    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PeerComparison:
    """Opens the peers of a `detector` that was opened from `model`, and times them on `image` with these `options`."""

    def __init__(self, model: Path | None, detector: Detector, image: np.ndarray, options: Options) -> None:
        self._model, self._detector, self._image, self._options = model, detector, image, options
        self._bundle, self._settings = Bundle.open(model), detector.settings(**options)
        self._on_gpu = detector.device != "CPU"
        self._cleanup = ExitStack()
        self._absent: dict[str, str] = {}  # why each peer could not be timed

    def _backend_peer(self, name: str, backend: Backend) -> Candidate:
        peer = BackendPeer(backend, self._settings)
        self._cleanup.callback(peer.sampler.close)
        return Candidate(name, backend.precision, partial(peer, self._image))

    def _available_precisions(self, backend: str, precisions: Collection[str]) -> list[str]:
        """Return those of the `precisions` in which this back end can run the model here."""
        available = [precision for precision in runnable()[backend] if precision in precisions]
        if "int8" in available and BundleAtPrecision(self._bundle, "int8").folder is None:
            available.remove("int8")  # the bundle has not been calibrated
        return available

    def _torch_peers(self, compiled: bool, precisions: Collection[str]) -> Iterator[Candidate]:
        name = "torch.compile" if compiled else STYLES["eager"]
        if not runnable()["torch"]:
            self._absent[name] = f"run: {install_command('torch')}"
            return
        if compiled and not self._on_gpu and not shutil.which(os.environ.get("CXX", "c++")):
            self._absent[name] = "it needs a C++ compiler"
            return
        from .peers import torch_peer

        if self._on_gpu:
            device = "cuda"
            available = ["fp16" if self._detector.precision == "int8" else self._detector.precision]
            styles = ["torchvision", "gather"] if compiled else ["eager"]
        else:
            device = "cpu"
            supported = ["fp32", "bf16"] if compiled and _torch_has_bf16() else ["fp32"]
            available = [precision for precision in precisions if precision in supported]
            styles = ["gather"] if compiled else ["eager"]  # torchvision's RoIAlign would use only one thread
        for precision in available:
            for style in styles:
                frame = partial(torch_peer(self._bundle, self._settings, device, precision, style), self._image)
                if self._on_gpu:
                    for _ in range(3):  # torch.compile takes one run each to compile, warm up and record
                        frame()
                yield Candidate(STYLES[style], precision, frame)

    def _openvino_peers(self, precisions: Collection[str]) -> Iterator[Candidate]:
        if not runnable()["openvino"]:
            self._absent["OpenVINO"] = f"run: {install_command('openvino')}"
        for precision in self._available_precisions("openvino", precisions):
            yield self._backend_peer("OpenVINO", plain_openvino(self._bundle, precision))

    def _other_backends(self) -> Iterator[Candidate]:
        detector = self._detector
        for backend in ("onnxruntime", "openvino"):
            if backend != detector.backend and self._available_precisions(backend, [detector.precision]):
                other = self._cleanup.enter_context(Detector(self._model, backend, detector.precision))
                frame = partial(other, self._image, **self._options)
                yield Candidate(f"diffdet --backend {backend}", detector.precision, frame, is_peer=False)

    def _candidates(self, kinds: Collection[str], precisions: Collection[str]) -> Iterator[Candidate]:
        if "diffdet" in kinds and not self._on_gpu:
            yield from self._other_backends()
        if "eager" in kinds:
            yield from self._torch_peers(compiled=False, precisions=precisions)
        if "compile" in kinds:
            yield from self._torch_peers(compiled=True, precisions=precisions)
        if "openvino" in kinds and not self._on_gpu:
            yield from self._openvino_peers(precisions)
        if "tensorrt" in kinds and self._detector.backend == "tensorrt":
            from ..engine.backends.tensorrt.runner import TensorRtBackend

            backend = TensorRtBackend(self._bundle, self._detector.precision, STANDARD)
            yield self._backend_peer("TensorRT, standard operators", backend)

    def add_to(self, report: Report, kinds: Collection[str], precisions: Collection[str], seconds: float) -> None:
        """Time the peers of these `kinds` that run on the detector's device, and add them to the report.

        The detector's frame is timed again among them, and replaces the one in the report.
        """
        with self._cleanup:
            candidates = list(self._candidates(kinds, precisions))
            calls: list[Callable[[], Detections]] = [partial(self._detector, self._image, **self._options)]
            calls += [candidate.frame for candidate in candidates]
            timings = measure_interleaved(calls, seconds)
        report.frame = timings[0]
        comparable = {}  # the medians of the peers that have the detector's precision
        for candidate, timing in zip(candidates, timings[1:], strict=True):
            same_precision = candidate.precision == self._detector.precision
            name = candidate.name if same_precision else f"{candidate.name}, {candidate.precision}"
            if candidate.is_peer:
                report.peers[name] = timing
                if same_precision:
                    comparable[name] = timing.median
            else:
                report.other_backends[name] = timing
        report.fastest_peer = min(comparable, key=lambda name: comparable[name], default=None)
        report.absent_peers = self._absent
