"""Oriented boxes from upright labels.

An upright label is the hull of its object. The hull's shape says how far from the axes an object of that class can
lie, but not to which side. The image's edges settle that, and the sides then follow from the hull.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from ..data.images import read_image
from ..data.labels import Sample
from ..data.labels.sample import class_key
from ..data.progress import progress
from ..geometry.boxes import le90, to_xyxy

log = logging.getLogger(__name__)
_ANGLES = np.radians(np.arange(-90, 90, 3.0))[:, None]  # the candidates
_ALONG_AXES = np.abs(np.sin(2 * _ANGLES[:, 0])) < 1e-6
_PATCH, _MARGIN = 32, 1.25  # a patch's side in pixels, and as a multiple of its hull's long side
_ALIGNED_QUANTILE = 0.85  # objects that happen to lie along an axis show their class's elongation
_SHAPE_WEIGHT = 0.2  # of the class's elongation against the hull, which says nothing of it at 45 degrees
_MISFIT_WEIGHT = 5.0
_END_WEIGHT = 0.5  # of edges across an object, against those along it
_SHARPNESS = 5
_AXIS_BONUS = 0.02  # where the image is undecided, the label stays as it is


def _hull_sides(boxes: np.ndarray) -> np.ndarray:
    edges = to_xyxy(boxes)
    return np.maximum(edges[:, 2:] - edges[:, :2], 1e-3)


def _elongations(samples: Sequence[Sample]) -> dict[str, float]:
    """The usual ratio of length to width of each class that has upright labels."""
    ratios = defaultdict(list)
    for sample in samples:
        sides = _hull_sides(sample.boxes)
        for index in np.flatnonzero(sample.upright):
            ratios[class_key(sample.names[index])].append(sides[index].max() / sides[index].min())
    return {name: float(np.quantile(values, _ALIGNED_QUANTILE)) for name, values in ratios.items()}


def _candidates(hull: np.ndarray, elongation: float) -> tuple[np.ndarray, np.ndarray]:
    """At each angle, the sides (angles, 2) that best fit the hull (w, h) and the elongation, and their misfit."""
    ratios = elongation * np.exp(np.linspace(-1.2, 1.2, 49))
    cos, sin = np.abs(np.cos(_ANGLES)), np.abs(np.sin(_ANGLES))
    # The log of the width at which the box would span the hull, on each axis: (angles, ratios).
    across, down = np.log(hull[0] / (ratios * cos + sin)), np.log(hull[1] / (ratios * sin + cos))
    misfit = (across - down) ** 2 + (_SHAPE_WEIGHT * np.log(ratios / elongation)) ** 2
    misfit[:, ratios < 1] = np.inf
    rows, best = np.arange(len(_ANGLES)), misfit.argmin(1)
    width = np.exp((across + down)[rows, best] / 2)
    return np.column_stack([width * ratios[best], width]), misfit[rows, best]


def _edge_evidence(image: np.ndarray, centre: np.ndarray, hull: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """For each candidate, the strength of the edges in it that run along or across it. The best has 1."""
    span = int(np.clip(round(_MARGIN * hull.max()), 3, 2 * max(image.shape)))
    patch = cv2.getRectSubPix(image, (span, span), tuple(centre - 0.5), patchType=cv2.CV_32F)
    patch = cv2.resize(patch, (_PATCH, _PATCH), interpolation=cv2.INTER_AREA if span > _PATCH else cv2.INTER_CUBIC)
    patch = cv2.GaussianBlur(patch, (0, 0), 0.8)
    gradients = (cv2.Scharr(patch, -1, 1, 0) + 1j * cv2.Scharr(patch, -1, 0, 1)).reshape(-1, 3)
    gradient = gradients[np.arange(len(gradients)), np.abs(gradients).argmax(1)]  # of the strongest channel
    steps = (np.arange(_PATCH) + 0.5 - _PATCH / 2) * span / _PATCH
    turn = np.exp(-1j * _ANGLES)
    positions = (steps + 1j * steps[:, None]).ravel() * turn  # (angles, pixels), in each candidate's frame
    reach = sides / 2 + 0.05 * hull.max()
    inside = (np.abs(positions.real) < reach[:, :1]) & (np.abs(positions.imag) < reach[:, 1:])
    strength = np.abs(gradient)
    sideways = (gradient / (strength + 1e-6) * turn).imag ** 2
    agreement = sideways**_SHARPNESS + _END_WEIGHT * (1 - sideways) ** _SHARPNESS
    evidence = (inside * strength * agreement).sum(1) / np.sqrt(inside.sum(1) + 1)
    return (evidence + 1e-6) / (evidence.max() + 1e-6)


def _oriented(image: np.ndarray, centre: np.ndarray, hull: np.ndarray, elongation: float) -> list[float]:
    sides, misfit = _candidates(hull, elongation)
    merit = _edge_evidence(image, centre, hull, sides) - _MISFIT_WEIGHT * misfit
    best = (merit + _AXIS_BONUS * _ALONG_AXES).argmax()
    if _ALONG_AXES[best]:
        return [*centre, *hull, 0.0]
    return [*centre, *sides[best], _ANGLES[best, 0]]


def orient_labels(samples: Sequence[Sample]) -> list[Sample]:
    """The samples, with each upright label replaced by the oriented box that it most likely encloses."""
    count = sum(int(sample.upright.sum()) for sample in samples)
    if count:
        log.info("%d labels are upright hulls; their angles are estimated from the images", count)
    elongations, oriented = _elongations(samples), []
    for sample in progress(samples, "orienting upright labels", len(samples)):
        if sample.upright.any():
            image, boxes, sides = read_image(sample.image), sample.boxes.copy(), _hull_sides(sample.boxes)
            for index in np.flatnonzero(sample.upright & (sample.boxes[:, 3] > 0)):
                elongation = elongations[class_key(sample.names[index])]
                boxes[index] = _oriented(image, boxes[index, :2], sides[index], elongation)
            sample = replace(sample, boxes=le90(boxes), upright=np.zeros_like(sample.upright))
        oriented.append(sample)
    return oriented
