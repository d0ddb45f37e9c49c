"""The boxes that enter and leave each sampling step on one image."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...data.results import Detections
from ...engine.backends.interface import Features, Graphs, Step, Tensor
from ...engine.backends.onnxruntime import Session
from ...engine.bundle import GRAPHS
from ...engine.detector import Detector
from ...engine.graphs.editing import inputs_of, parse, serialise, sort_and_prune
from ...engine.graphs.pooling import pooling_nodes
from ...engine.postprocess import to_detections
from ...engine.sampling import HostRun, Job


class StepBoxes(NamedTuple):
    """One step's boxes, in pixels of the image. A row of `noisy` becomes the same row of `denoised`."""

    noisy: np.ndarray  # (n, 5)
    denoised: np.ndarray  # (n, 5), before the score threshold and NMS
    scores: np.ndarray  # (n,) of each denoised box's best class
    detections: Detections  # after the score threshold and NMS


def _noisy_boxes_graph(head: bytes) -> Session:
    """Cut the head off at the boxes that its first stage pools from.

    Each family decodes its diffusion state into boxes in its own way. The head holds that code already, and needs no
    PyTorch to run it.
    """
    model = parse(head)
    graph = model.graph
    graph.outputs[:] = [inputs_of(pooling_nodes(model)[0])[0]]
    sort_and_prune(model)
    model.functions.clear()
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return Session(serialise(model))


class _RecordingGraphs:
    """A back end's `Graphs`, which also keep the noisy boxes, denoised boxes and scores of the latest step."""

    def __init__(self, graphs: Graphs, head: bytes) -> None:
        self._graphs, self._decode_state = graphs, _noisy_boxes_graph(head)

    def put(self, array: np.ndarray) -> Tensor:
        return self._graphs.put(array)

    def get(self, tensor: Tensor) -> np.ndarray:
        return self._graphs.get(tensor)

    def backbone(self, image: Tensor, size: Tensor) -> Mapping[str, Tensor]:
        return self._graphs.backbone(image, size)

    def head(self, features: Features, state: Tensor, noise: Tensor, coefficients: Tensor, final: bool) -> Step:
        tensors = {**features, "state": state, "coefficients": coefficients}
        inputs = {name: self.get(tensors[name]) for name in self._decode_state.inputs}
        (self.noisy,) = self._decode_state(inputs).values()
        step = self._graphs.head(features, state, noise, coefficients, final)
        self.denoised, self.scores = self.get(step.boxes), self.get(step.scores)
        return step


def record_steps(detector: Detector, image: np.ndarray, steps: int) -> list[StepBoxes]:
    """Detect in a whole RGB image with the model's defaults, and return each step's boxes. It needs head.onnx."""
    settings = detector.settings(steps=steps).for_tile(image.shape)
    job, sampler = Job([image], settings), detector.sampler
    y_scale, x_scale = np.divide(image.shape[:2], settings.manifest.resize.scaled(image.shape))
    to_image = np.array([x_scale, y_scale, x_scale, y_scale, 1])
    recorded = []
    with sampler.exclusive():
        graphs = _RecordingGraphs(sampler.backend.graphs(job.shape), detector.bundle.read(GRAPHS["head"]))
        run = HostRun(job, graphs)
        run.load()
        run.encode()
        run.begin(settings)
        for _ in range(steps):
            run.step()
            detections = to_detections(run.suppress(settings)[0], image.shape, settings)
            noisy, denoised = graphs.noisy[0] * to_image, graphs.denoised[0] * to_image
            recorded.append(StepBoxes(noisy, denoised, graphs.scores[0].max(1), detections))
    return recorded
