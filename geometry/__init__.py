"""Oriented boxes, their overlap, suppression and average precision.

A box is `(cx, cy, w, h, angle)`. x points right and y down, and pixel i covers [i, i + 1]. The w
side runs along `(cos angle, sin angle)`, so a positive angle turns clockwise on screen.
"""

from .boxes import corners, from_corners, le90
from .overlap import iou, paired_iou
from .suppression import nms

__all__ = ["corners", "from_corners", "iou", "le90", "nms", "paired_iou"]
