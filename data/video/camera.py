"""Cameras and GStreamer pipelines, through OpenCV."""

import time
from collections.abc import Iterator

import cv2
import numpy as np

from ...errors import DiffdetError
from ..sources import CAMERA
from .feed import check_size, plausible_rate


class CameraFeed:
    frames: int | None = None

    def __init__(self, name: str) -> None:
        self._name, camera = name, name.removeprefix(CAMERA)
        if camera.isdecimal():
            self._capture = cv2.VideoCapture(int(camera))
        else:
            self._capture = cv2.VideoCapture(camera, cv2.CAP_GSTREAMER)
        if not self._capture.isOpened():
            raise DiffdetError(
                f"cannot open {name}; check that it is connected and free; a pipeline needs an OpenCV with GStreamer"
            )
        self.rate = plausible_rate(self._capture.get(cv2.CAP_PROP_FPS))

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        while True:
            read, frame = self._capture.read()
            if not read:
                return
            check_size(self._name, *frame.shape[1::-1])
            yield time.monotonic(), frame if frame.ndim == 2 else cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)

    def close(self) -> None:
        self._capture.release()
