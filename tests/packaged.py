"""A client of the one-file detector, written from docs/embedding.md."""

import numpy as np
from diffdet.data.results import Detections
from diffdet.engine.backends.onnxruntime import Session
from diffdet.geometry import le90
from support import from_xyxy


def run_package(model, images):
    """The output for RGB images, from a file's content or its session."""
    session = Session(model) if isinstance(model, bytes) else model
    return session({"images": np.stack(images).transpose(0, 3, 1, 2) / np.float32(255)})["output0"]


def as_detections(rows, manifest):
    """One image's rows."""
    rows = rows[rows[:, 4] > 0]
    boxes = from_xyxy(rows) if manifest.upright else rows[:, [0, 1, 2, 3, 6]]
    return Detections(le90(boxes), rows[:, 4], rows[:, 5].astype(int), manifest.classes)
