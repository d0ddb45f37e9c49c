"""The graphs on a CPU, through ONNX Runtime."""

import os
from collections.abc import Mapping

import numpy as np
import onnxruntime

from ..errors import DiffdetError
from ..plugins.native import ROI_ALIGN_PLUGIN
from .backend import Backend
from .sampling import Graphs, Shape, Step

_TWIN = "CpuScannedRoiAlign"  # as long as the name that it replaces


def cpu_twin(function: str) -> str:
    """The name of a pooling function's twin, which computes the same and is faster on a CPU."""
    return function.replace(ROI_ALIGN_PLUGIN, _TWIN)


def _calling_twins(graph: bytes) -> bytes:
    """Renames the calls where they lie. Importing onnx to do it would double the time to a first detection."""
    op_type = bytes([4 << 3 | 2, len(_TWIN) + 1])  # NodeProto's fourth field: a string, of a name and one digit
    usual, twin = (op_type + name.encode() for name in (ROI_ALIGN_PLUGIN, _TWIN))
    return graph.replace(usual, twin) if graph.rfind(_TWIN.encode()) >= 0 else graph


class Session:
    def __init__(self, graph: bytes, fuse: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would take a second block of memory for each image size
        # The two graphs take turns, and a spinning thread of one would hold up the other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_quant_qdq", str(int(not fuse)))
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.intra_op_num_threads = int(threads)
        self._session = onnxruntime.InferenceSession(_calling_twins(graph), options, ["CPUExecutionProvider"])
        self.inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def __call__(self, **tensors: np.ndarray) -> dict[str, np.ndarray]:
        results = self._session.run(None, {name: tensors[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))


class OnnxRuntimeBackend(Backend):
    def __init__(self, backbone: bytes, head: bytes, precision: str = "fp32", fuse: bool = True) -> None:
        """Without `fuse`, Q/DQ nodes run as they are written, and not as integer kernels."""
        self._backbone, self._head = Session(backbone, fuse), Session(head, fuse)
        self.precision = precision
        for name, session, wanted in (("backbone", self._backbone, "image"), ("head", self._head, "noise")):
            if wanted not in session.inputs:
                raise DiffdetError(f"the {name} graph has no input '{wanted}', so it is another graph; export again")

    def graphs(self, shape: Shape) -> Graphs:
        return self

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def get(self, tensor: np.ndarray) -> np.ndarray:
        return tensor

    def backbone(self, image: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
        return self._backbone(image=image, size=size)

    def head(
        self,
        features: Mapping[str, np.ndarray],
        state: np.ndarray,
        noise: np.ndarray,
        coefficients: np.ndarray,
        final: bool,
    ) -> Step:
        return Step(**self._head(**features, state=state, noise=noise, coefficients=coefficients))
