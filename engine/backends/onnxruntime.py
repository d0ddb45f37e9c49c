"""Runs the graphs on a CPU with ONNX Runtime."""

import os
from collections.abc import Collection, Mapping

import numpy as np
import onnxruntime

from ...errors import DiffdetError
from ..graphs.cpu import TABLE
from .interface import Backend, Features, Graphs, Shape, Step
from .table import FeatureTable, HostGraph


def thread_limit() -> int:
    """Return the number of threads that OMP_NUM_THREADS allows, or 0 to leave the choice to the runtime."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdecimal() else 0


def check_inputs(graph: str, inputs: Collection[str]) -> None:
    """Refuse a "backbone" or "head" whose inputs show it to be another graph, as when the files were swapped."""
    wanted = {"backbone": "image", "head": "noise"}[graph]
    if wanted not in inputs:
        raise DiffdetError(f"the {graph} graph has no input '{wanted}', so it is another graph; export again")


class Session:
    """One loaded graph. Without `fuse`, Q/DQ nodes run as they are written, and not as integer kernels."""

    def __init__(self, graph: bytes, fuse: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only
        options.enable_mem_pattern = False  # it would take a second block of memory for each image size
        # The two graphs take turns, and a spinning thread of one would hold up the other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "0" if fuse else "1")
        options.intra_op_num_threads = thread_limit()
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.inputs = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the graph on those of the `tensors` that it has inputs for, and return its outputs by name."""
        results = self._session.run(None, {name: tensors[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))

    def into(self, tensors: Mapping[str, np.ndarray], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the graph, and write the outputs that `arrays` names straight into those arrays."""
        binding = self._session.io_binding()
        inputs = {name: np.ascontiguousarray(tensors[name]) for name in self.inputs}
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name in self._outputs:
            if name in arrays:
                array = arrays[name]
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            else:
                binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        results = zip(self._outputs, binding.get_outputs(), strict=True)
        return {name: arrays[name] if name in arrays else result.numpy() for name, result in results}


class OnnxRuntimeBackend(Backend):
    """Runs a backbone and a head that take and return NumPy arrays. OpenVINO's graphs use it too."""

    def __init__(self, backbone: HostGraph, head: HostGraph, precision: str = "fp32") -> None:
        self._backbone, self._head, self.precision = backbone, head, precision

    @classmethod
    def of(cls, graphs: Mapping[str, bytes], precision: str = "fp32", fuse: bool = True) -> "OnnxRuntimeBackend":
        """Load the serialised backbone and head as they are. `graphs.cpu.for_cpu` makes their fast forms."""
        sessions = {name: Session(graph, fuse) for name, graph in graphs.items()}
        for name, session in sessions.items():
            check_inputs(name, session.inputs)
        backbone, head = sessions["backbone"], sessions["head"]
        if TABLE not in head.inputs:
            return cls(backbone, head, precision)
        table = FeatureTable(head.inputs, backbone.into, head)
        return cls(table.run_backbone, table.run_head, precision)

    def graphs(self, shape: Shape) -> Graphs:
        return self

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def get(self, tensor: np.ndarray) -> np.ndarray:
        return tensor

    def backbone(self, image: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
        return self._backbone({"image": image, "size": size})

    def head(
        self, features: Features, state: np.ndarray, noise: np.ndarray, coefficients: np.ndarray, final: bool
    ) -> Step:
        return Step(**self._head({**features, "state": state, "noise": noise, "coefficients": coefficients}))

    def close(self) -> None:
        del self._backbone, self._head
