"""Our kernels on NumPy arrays, through their source under the CPU simulator."""

import ctypes

import numpy as np
from diffdet.plugins.kernels import Nms, Resize
from stand_in.libraries import simulate, simulator


def nms_kernel(boxes, scores, rows, workspace, shape, threshold):
    """From the four addresses, for scores of this shape: (batch, steps, boxes, classes)."""
    kernel = Nms(boxes=boxes, scores=scores, detections=rows, threshold=threshold)
    kernel.batch, kernel.steps, kernel.boxes_per_step, kernel.classes = shape
    kernel.use_workspace(workspace)
    return kernel


def nms(boxes, scores, threshold):
    """boxes (steps, n, 5) and scores (steps, n, classes) give every row; a suppressed one has the class -1."""
    boxes, scores = np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(scores, np.float32)
    rows = np.empty((boxes.size // 5, 7), np.float32)
    workspace = np.full(Nms.workspace_bytes(1, len(rows)), 255, np.uint8)
    simulate(nms_kernel(*(x.ctypes.data for x in (boxes, scores, rows, workspace)), (1, *scores.shape), threshold))
    return rows


def resize_kernel(address, shape, strides, rule, bgr=False):
    """Its canvas and its table are still to be set."""
    kernel = Resize(image=address, pitch=strides[0], pixel_bytes=strides[1], bgr=bgr)
    kernel.set_sizes(shape[:2], rule.scaled(shape), rule.canvas(shape), rule.antialias)
    return kernel


def resize(image, rule, bgr=False):
    kernel = resize_kernel(image.ctypes.data, image.shape, image.strides, rule, bgr)
    canvas, table = np.full((*rule.canvas(image.shape), 3), 99, np.uint8), np.empty(kernel.table_bytes, np.uint8)
    kernel.canvas, kernel.table = canvas.ctypes.data, table.ctypes.data
    simulate(kernel)
    height, width = rule.extent(image.shape)
    return canvas[:height, :width]


def paired_iou(a, b):
    a, b = np.ascontiguousarray(a, np.float32), np.ascontiguousarray(b, np.float32)
    result = np.empty(len(a), np.float32)
    simulator().simulated_iou(*(ctypes.c_void_p(x.ctypes.data) for x in (a, b, result)), len(a))
    return result
