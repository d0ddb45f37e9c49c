"""Read cameras and GStreamer pipelines with OpenCV."""

import functools
import time
from collections.abc import Iterator

import cv2
import numpy as np

from ...errors import DiffdetError
from ..sources import CAMERA_PREFIX, camera_name
from .feed import Capture, check_size, plausible_rate


def _to_rgb_order(frame: np.ndarray) -> np.ndarray:
    return frame if frame.ndim == 2 else cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


class CameraFeed:
    """The live frames of "camera:N" or "camera:GSTREAMER PIPELINE"."""

    frames: int | None = None
    live = True

    def __init__(self, name: str) -> None:
        self._name, camera = camera_name(name), name.removeprefix(CAMERA_PREFIX)
        self._stopping = False
        if camera.isdecimal():
            self._capture = cv2.VideoCapture(int(camera))
        else:
            self._capture = cv2.VideoCapture(camera, cv2.CAP_GSTREAMER)
        if not self._capture.isOpened():
            raise DiffdetError(
                f"cannot open {self._name}; check that it is connected and not in use; "
                "a pipeline needs an OpenCV with GStreamer"
            )
        self.rate = plausible_rate(self._capture.get(cv2.CAP_PROP_FPS))

    def __iter__(self) -> Iterator[Capture]:
        while not self._stopping:
            ok, frame = self._capture.read()
            if not ok:
                return
            check_size(self._name, width=frame.shape[1], height=frame.shape[0])
            yield Capture(time.monotonic(), functools.partial(_to_rgb_order, frame))

    def interrupt(self) -> None:
        self._stopping = True

    def close(self) -> None:
        self._capture.release()
