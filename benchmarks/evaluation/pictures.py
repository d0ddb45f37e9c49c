"""An image with its labels and detections drawn, and its mistakes marked."""

import cv2
import numpy as np

from ...data.drawing import draw_outlines, encode_image
from ...data.images import open_image
from ...data.levels import ReadOptions
from ...geometry.boxes import corners
from .mistakes import ImageMistakes

KEY = (
    "Green: a labelled object that was found. Blue: the detection that found it. Yellow: a missed object. "
    "Red: a false alarm, with its class and score. Grey: a label or a detection that does not count."
)
_GREEN, _BLUE, _YELLOW, _RED, _GREY = (60, 220, 120), (70, 170, 255), (255, 225, 0), (255, 80, 80), (170, 170, 170)
_SIDE = 1024  # the picture's longer side
_LARGEST_WHOLE = 2048  # in a larger scene shrunk to `_SIDE`, objects would vanish
_FONT, _FONT_SCALE, _LINE = cv2.FONT_HERSHEY_SIMPLEX, 0.5, 16  # the height of a line of text, in pixels


def _window(image: ImageMistakes, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and the size, both x and y, of the part to show: all, or a scene's worst square."""
    size = np.array(shape[1::-1])
    if size.max() <= _LARGEST_WHOLE:
        return np.zeros(2, int), size
    centres = np.vstack([image.sample.boxes[image.missed, :2], image.detections.boxes[image.false_alarms, :2]])
    cells, counts = np.unique(centres // _SIDE, axis=0, return_counts=True)
    window = np.minimum(size, _SIDE)
    return np.clip(cells[counts.argmax()] * _SIDE, 0, size - window).astype(int), window


def _write(canvas: np.ndarray, captioned: np.ndarray, text: str, corner: np.ndarray, colour: tuple[int, ...]) -> None:
    """Write on a darkened ground from the top left `corner`, unless that would cover an earlier text."""
    left, top = corner.astype(int).tolist()
    (width, _), _ = cv2.getTextSize(text, _FONT, _FONT_SCALE, 1)
    area = np.s_[max(top, 0) : max(top + _LINE, 0), max(left, 0) : max(left + width, 0)]
    if captioned[area].any():
        return
    captioned[area] = True
    canvas[area] //= 4
    cv2.putText(canvas, text, (left, top + _LINE - 4), _FONT, _FONT_SCALE, colour, 1, cv2.LINE_AA)


def draw(image: ImageMistakes, read_options: ReadOptions) -> tuple[bytes, str]:
    """Return a JPEG picture of an image that has mistakes, and its caption."""
    sample, detections = image.sample, image.detections
    scene = open_image(sample.image, read_options)
    origin, size = _window(image, scene.shape)
    (left, top), (right, bottom) = origin.tolist(), (origin + size).tolist()
    zoom = _SIDE / size.max()
    canvas = cv2.resize(
        np.asarray(scene[top:bottom, left:right]),
        np.maximum(1, np.round(size * zoom)).astype(int).tolist(),
        interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR,
    )
    labelled, detected = ((corners(boxes) - origin) * zoom for boxes in (sample.boxes, detections.boxes))
    # A false alarm's name goes above it and a missed object's below, as the two often coincide.
    captioned = np.zeros(canvas.shape[:2], bool)
    for alarm, outline in zip(detections[image.false_alarms], detected[image.false_alarms], strict=True):
        _write(canvas, captioned, f"{alarm.name} {alarm.score:.2f}", outline.min(0) - [0, _LINE + 2], _RED)
    for index in np.flatnonzero(image.missed):
        below = np.array([labelled[index, :, 0].min(), labelled[index, :, 1].max() + 2])
        _write(canvas, captioned, sample.names[index], below, _YELLOW)
    layers = (
        (labelled[~image.scored], _GREY, 1),
        (detected[~image.hits & ~image.false_alarms], _GREY, 1),
        (labelled[image.scored & ~image.missed], _GREEN, 1),
        (detected[image.hits], _BLUE, 1),
        (labelled[image.missed], _YELLOW, 2),
        (detected[image.false_alarms], _RED, 2),
    )
    for outlines, colour, weight in layers:
        draw_outlines(canvas, outlines, colour, weight)

    caption = f"{sample.image.name}: {image.missed.sum()} of {image.scored.sum()} objects missed"
    caption += f"; false alarms: {image.false_alarms.sum()}"
    if max(scene.shape[:2]) > _LARGEST_WHOLE:
        caption += f". Shown from x {left} to {right}, y {top} to {bottom}"
    return encode_image(canvas, ".jpg"), caption
