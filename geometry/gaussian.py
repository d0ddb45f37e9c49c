"""Converts between boxes, their Gaussians, and points drawn from those Gaussians.

A box stands for the Gaussian with mean (cx, cy) and covariance R diag((w/m)^2, (h/m)^2) R^T. Every
map here uses the symmetric square root of that covariance, so all of them commute with rotation.
"""

from .arrays import Array, columns, namespace

SIGMAS = 6.0
"""The m above: how many standard deviations span a box's side."""

_SMALLEST_VARIANCE = 1e-4  # keeps collinear points invertible


def covariance(boxes: Array, power: float = 1.0) -> Array:
    """Return the covariance (..., 2, 2) of boxes (..., 5), raised to `power`."""
    xp = namespace(boxes)
    along, across = columns((boxes[..., 2:4] / SIGMAS) ** (2 * power))
    mean, half_gap = (along + across) / 2, (along - across) / 2
    cos, sin = half_gap * xp.cos(2 * boxes[..., 4]), half_gap * xp.sin(2 * boxes[..., 4])
    return xp.stack([xp.stack([mean + cos, sin], -1), xp.stack([sin, mean - cos], -1)], -2)


def _multiply(matrix: Array, points: Array) -> Array:
    # Not `@`: a matrix product would run in reduced precision under autocast and TF32.
    return matrix[..., None, :, 0] * points[..., :1] + matrix[..., None, :, 1] * points[..., 1:]


def colour(unit: Array, boxes: Array) -> Array:
    """Map standard normal points (..., k, 2) to the Gaussian of each box (..., 5)."""
    return boxes[..., None, :2] + _multiply(covariance(boxes, 0.5), unit)


def whiten(points: Array, boxes: Array) -> Array:
    """Express points (..., k, 2) in standard deviations of each box: the inverse of `colour`."""
    return _multiply(covariance(boxes, -0.5), points - boxes[..., None, :2])


def fit(points: Array) -> Array:
    """Return the box (..., 5) of the maximum-likelihood Gaussian of points (..., k, 2)."""
    xp = namespace(points)
    centre = points.mean(-2)
    x, y = columns(points - centre[..., None, :])
    xx, yy, xy = (x * x).mean(-1), (y * y).mean(-1), (x * y).mean(-1)
    mean, half_gap = (xx + yy) / 2, xp.sqrt((xx - yy) ** 2 / 4 + xy**2)
    eigenvalues = xp.stack([mean + half_gap, mean - half_gap], -1)
    sides = SIGMAS * xp.sqrt(xp.clip(eigenvalues, _SMALLEST_VARIANCE, None))
    return xp.concatenate([centre, sides, xp.arctan2(2 * xy, xx - yy)[..., None] / 2], -1)


def move_points(points: Array, boxes: Array) -> Array:
    """Move points (..., k, 2) so that `fit` gives exactly `boxes`.

    New points would not do: the box fitted to eight independent draws has a median IoU of only 0.58 with the true one.
    """
    return colour(whiten(points, fit(points)), boxes)
