"""The graphs on a CPU, through ONNX Runtime."""

from collections.abc import Mapping

import numpy as np
import onnxruntime

from .backend import Backend
from .sampling import Graphs, Shape, Step


class _Session:
    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # The two graphs take turns, and a spinning thread of one would hold up the other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def __call__(self, **tensors: np.ndarray) -> dict[str, np.ndarray]:
        results = self._session.run(None, {name: tensors[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))


class OnnxRuntimeBackend(Backend):
    def __init__(self, backbone: bytes, head: bytes) -> None:
        self._backbone, self._head = _Session(backbone), _Session(head)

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
