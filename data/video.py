"""Frames from video files and cameras, and annotated video, through OpenCV."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np

from ..errors import DiffdetError
from .files import staged
from .sources import CAMERA

MAX_PIXELS = 8192 * 8192
_USUAL_RATE = 30.0
_ENOUGH = 0.9  # of the frames that a file declares; some containers only estimate their number


class Video:
    """The RGB frames of a file, of camera number `source`, or of "camera:N" or "camera:GSTREAMER PIPELINE".

    Use it as a context manager, and iterate over it.
    """

    def __init__(self, source: str | int | os.PathLike[str]) -> None:
        self.name = f"{CAMERA}{source}" if isinstance(source, int) else os.fspath(source)
        self.live = self.name.startswith(CAMERA)
        if self.live:
            camera = self.name.removeprefix(CAMERA)
            self._capture = (
                cv2.VideoCapture(int(camera)) if camera.isdecimal() else cv2.VideoCapture(camera, cv2.CAP_GSTREAMER)
            )
            remedy = "check that it is connected and free; a pipeline needs an OpenCV with GStreamer"
        elif Path(self.name).is_file():
            self._capture = cv2.VideoCapture(str(Path(self.name).absolute()))
            remedy = "it is empty, damaged or in a codec that OpenCV lacks"
        else:
            raise DiffdetError(f"{self.name} does not exist; check the path")
        if not self._capture.isOpened():
            raise DiffdetError(f"cannot open {self.name}; {remedy}")
        get = self._capture.get
        if get(cv2.CAP_PROP_FRAME_WIDTH) * get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            self._capture.release()
            raise DiffdetError(f"{self.name} has frames of over {MAX_PIXELS:,} pixels; scale it down")
        self.rate = rate if 0 < (rate := get(cv2.CAP_PROP_FPS)) <= 1000 else _USUAL_RATE
        self.frames = int(count) if not self.live and 0 < (count := get(cv2.CAP_PROP_FRAME_COUNT)) < 1e9 else None

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    def __iter__(self) -> Iterator[np.ndarray]:
        for count in itertools.count():
            read, frame = self._capture.read()
            if not read:
                if not count or count < math.floor(_ENOUGH * (self.frames or 0)):
                    raise DiffdetError(
                        f"{self.name} ends after {count} of {self.frames or 'its'} frames; it is damaged"
                    )
                return
            yield cv2.cvtColor(frame, cv2.COLOR_GRAY2RGB if frame.ndim == 2 else cv2.COLOR_BGR2RGB)


@contextmanager
def video_writer(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """What adds an RGB frame to an MP4 file. The file appears at the end, if it got any."""
    writer = cv2.VideoWriter()
    with ExitStack() as stack:

        def write(frame: np.ndarray) -> None:
            if not writer.isOpened():
                draft = stack.enter_context(staged(path))
                stack.callback(writer.release)
                if not writer.open(str(draft), cv2.VideoWriter.fourcc(*"mp4v"), round(rate, 2), frame.shape[1::-1]):
                    raise DiffdetError(f"OpenCV cannot write the video {path}; use --format json")
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

        yield write
