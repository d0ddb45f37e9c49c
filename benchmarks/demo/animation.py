"""A GIF of a model's noisy boxes converging on the objects in a grey image."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...data.drawing import draw_outlines
from ...data.results import Detections
from ...errors import plural
from ...geometry.boxes import corners, le90
from .trajectory import StepBoxes

Colour = tuple[int, int, int]

WIDTH = 700
_HEADER, _FOOTER, _MARGIN = 52, 28, 16  # pixels
_PANEL, _SEA, _WHITE, _GREY = (10, 16, 28), (15, 27, 46), (255, 255, 255), (140, 156, 180)
_NOISY, _DENOISED, _DETECTED = (255, 176, 46), (56, 208, 255), (84, 240, 150)
_LOW_SCORE_OPACITY = 0.3
# Each frame adds about 12 KB, so there are few. The numbers are shares of the way from one real box to the next.
_DENOISING, _ADDING_NOISE = (0.12, 0.38, 0.68, 0.9), (0.5,)
_MOVING_MS, _NOISY_MS, _DENOISED_MS, _DETECTED_MS = 70, 900, 700, 2600


class _Frame(NamedTuple):
    stage: int  # the step, counted from 0; one more for the detections
    caption: str
    colour: Colour
    boxes: np.ndarray  # (n, 5)
    is_faint: np.ndarray  # (n,) bool
    milliseconds: int
    detections: Detections | None = None


def interpolate(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    """Return the boxes (n, 5) that lie `share` of the way from `start` to `end`, each turning the shorter way."""
    start = le90(start)
    change = le90(end) - start
    change[:, 4] = (change[:, 4] + np.pi / 2) % np.pi - np.pi / 2
    return start + share * change


def _frames(steps: Sequence[StepBoxes], score: float) -> Iterator[_Frame]:
    count = len(steps[0].noisy)
    none_faint = np.zeros(count, bool)
    for index, step in enumerate(steps):
        caption = "Some noise is added back"
        if index == 0:
            caption = f"{count} noisy boxes go in"
        else:
            for share in _ADDING_NOISE:
                boxes = interpolate(steps[index - 1].denoised, step.noisy, share)
                yield _Frame(index, caption, _NOISY, boxes, steps[index - 1].scores < score, _MOVING_MS)
        yield _Frame(index, caption, _NOISY, step.noisy, none_faint, _NOISY_MS)

        caption, is_faint = "The model denoises them", step.scores < score
        for share in _DENOISING:
            yield _Frame(index, caption, _DENOISED, interpolate(step.noisy, step.denoised, share), is_faint, _MOVING_MS)
        yield _Frame(index, caption, _DENOISED, step.denoised, is_faint, _DENOISED_MS)

    detections = steps[-1].detections
    caption = f"NMS leaves {plural(len(detections), 'detection')}"
    none_faint = np.zeros(len(detections), bool)
    yield _Frame(len(steps), caption, _DETECTED, detections.boxes, none_faint, _DETECTED_MS, detections)


def _blend(start: Colour, end: Colour, shares: float | np.ndarray) -> np.ndarray:
    """Return the colours (..., 3) that lie `shares` (...) of the way from `start` to `end`."""
    return (start + np.multiply.outer(shares, np.subtract(end, start))).round().astype(np.uint8)


def _palette() -> Image.Image:
    """One small palette serves every frame, so that a frame stores only the pixels that change."""
    ramps = [np.array([_PANEL, _GREY], np.uint8), _blend(_SEA, _WHITE, np.linspace(0, 1, 16))]
    ramps += [
        _blend(_SEA, colour, np.array([_LOW_SCORE_OPACITY, 0.65, 1])) for colour in (_NOISY, _DENOISED, _DETECTED)
    ]
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.concatenate(ramps).tobytes())
    return palette


def _font(size: int, name: str = "DejaVuSans") -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


class _Painter:
    """Draws frames: a header with the caption and the step, the image with its boxes, and a footnote."""

    def __init__(self, image: np.ndarray, steps: int, footnote: str) -> None:
        self._zoom = WIDTH / image.shape[1]
        grey = cv2.resize(image[..., 0], None, fx=self._zoom, fy=self._zoom, interpolation=cv2.INTER_CUBIC)
        # The darkest greys become one colour, since speckle would take most of the file.
        self._scene = _blend(_SEA, _WHITE, np.interp(grey, (28, 255), (0, 1)))
        self._stages = [*(str(number) for number in range(1, steps + 1)), "NMS"]
        self._footnote = footnote
        self._caption_font, self._stage_font = _font(21, "DejaVuSans-Bold"), _font(14, "DejaVuSans-Bold")
        self._small_font = _font(12)

    def paint(self, frame: _Frame) -> Image.Image:
        scene, outlines = self._scene.copy(), corners(frame.boxes) * self._zoom
        faint_colour = tuple(_blend(_SEA, frame.colour, _LOW_SCORE_OPACITY).tolist())
        is_pause = frame.milliseconds > _MOVING_MS  # antialiasing doubles a frame's size, and is not seen in motion
        draw_outlines(scene, outlines[frame.is_faint], faint_colour, 1, smooth=is_pause)
        scene = np.maximum(scene, self._scene)  # a faint line must not darken an object
        draw_outlines(
            scene, outlines[~frame.is_faint], frame.colour, 1 if frame.detections is None else 2, smooth=is_pause
        )

        picture = Image.new("RGB", (WIDTH, _HEADER + len(scene) + _FOOTER), _PANEL)
        picture.paste(Image.fromarray(scene), (0, _HEADER))
        draw = ImageDraw.Draw(picture)
        draw.text((_MARGIN, _HEADER / 2), frame.caption, frame.colour, self._caption_font, anchor="lm")
        draw.text((_MARGIN, picture.height - _FOOTER / 2), self._footnote, _GREY, self._small_font, anchor="lm")
        self._paint_stages(draw, frame)
        if frame.detections is not None:
            for detection, outline in zip(frame.detections, outlines, strict=True):
                above = outline[:, 0].mean(), _HEADER + outline[:, 1].min() - 4
                draw.text(above, f"{detection.name} {detection.score:.2f}", _WHITE, self._stage_font, anchor="md")
        return picture

    def _paint_stages(self, draw: ImageDraw.ImageDraw, frame: _Frame) -> None:
        """Draw a badge for each step and one for NMS, from right to left, and fill the current one."""
        right, middle = float(WIDTH - _MARGIN), _HEADER / 2
        for index, title in reversed(list(enumerate(self._stages))):
            left = right - draw.textlength(title, self._stage_font) - 18
            fill, ink = (frame.colour, _PANEL) if index == frame.stage else (_SEA, _GREY)
            draw.rounded_rectangle((round(left), middle - 13, round(right), middle + 13), 6, fill)
            draw.text(((left + right) / 2, middle), title, ink, self._stage_font, anchor="mm")
            right = left - 6
        draw.text((right - 4, middle), "step", _GREY, self._stage_font, anchor="rm")


def animate(image: np.ndarray, steps: Sequence[StepBoxes], score: float, footnote: str) -> bytes:
    """Return a looping GIF, `WIDTH` pixels wide. Denoised boxes that score under `score` are drawn faintly.

    The frames that pause show the recorded boxes, all of them. The short frames between those are interpolated.
    """
    painter, palette, frames = _Painter(image, len(steps), footnote), _palette(), list(_frames(steps, score))
    pictures = [painter.paint(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    durations, file = [frame.milliseconds for frame in frames], io.BytesIO()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0)
    return file.getvalue()
