"""Times each GPU kernel at the reference job's size, beside torchvision's operator and the kernel's memory floor.

The memory floor is the time to copy as many bytes as the kernel must read and write, at the measured bandwidth.
"""

import math
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor

from ..engine.cuda.torch_device import TorchDevice
from ..models import kernels
from ..models.pooling import flatten_boxes, taps
from ..models.spec import PoolSpec
from ..plugins.kernels import Nms
from .peers import torchvision_pooling
from .timing import Timing, measure

_SIDE, _BOXES, _WIDTH, _CLASSES = 1024, 900, 256, 15
_SETS = 8  # The launches cycle through this many inputs, so that they do not find their data in the L2 cache.


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _Timer:
    """Times launches on a GPU. Creating it measures the memory bandwidth."""

    def __init__(self, device: TorchDevice, seconds: float) -> None:
        self.device, self._seconds = device, seconds
        source, target = torch.randn(2, 64 << 20)
        self._ms_per_byte = self.time(lambda _: target.copy_(source)).median / _bytes(source, target)

    def time(self, launch: Callable[[int], object], capture: bool = True) -> Timing:
        """Time `launch`, which takes the index of its inputs. With `capture` it is replayed as a CUDA graph."""

        def every_set() -> None:
            for index in range(_SETS):
                launch(index)

        every_set()
        replay = self.device.capture(every_set).replay if capture else every_set

        def run() -> None:
            replay()
            self.device.synchronize()

        return measure(run, self._seconds, _SETS)

    def memory_floor(self, byte_count: int) -> Timing:
        milliseconds = byte_count * self._ms_per_byte
        return Timing(median=milliseconds, p90=milliseconds, p99=milliseconds, runs=0)


def _time_pooling(timer: _Timer, boxes: Tensor) -> dict[str, Timing]:
    """Time RoIAlign in FP16 on `boxes` (sets, 1, n, 5)."""
    spec = PoolSpec()
    sides = [_SIDE // stride for stride in spec.strides]
    maps = [[torch.randn(1, side, side, _WIDTH).half() for side in sides] for _ in range(_SETS)]
    channels_first = [[level.permute(0, 3, 1, 2).contiguous() for level in levels] for levels in maps]
    rows, _ = taps(maps[0], *flatten_boxes(boxes[0]), spec, (2, 2))
    read = len(rows.unique()) * _WIDTH * maps[0][0].element_size()
    written = _bytes(kernels.roi_align(maps[0], boxes[0], spec))
    return {
        "rotated RoIAlign": timer.time(lambda i: kernels.roi_align(maps[i], boxes[i], spec)),
        "  torchvision, upright, by level": timer.time(
            lambda i: torchvision_pooling(channels_first[i], boxes[i], spec, static=False), capture=False
        ),
        "  memory floor of RoIAlign": timer.memory_floor(read + written),
    }


def _time_nms(timer: _Timer, boxes: Tensor) -> dict[str, Timing]:
    """Time selection and NMS on `boxes` (1, n, 5), with random scores."""
    threshold = 0.6
    scores, rows = torch.rand(_BOXES, _CLASSES), torch.empty(_BOXES, 7)
    nms = Nms(boxes=boxes.data_ptr(), scores=scores.data_ptr(), detections=rows.data_ptr(), threshold=threshold)
    nms.steps, nms.batch, nms.boxes_per_step, nms.classes = 1, 1, _BOXES, _CLASSES
    workspace = torch.empty(Nms.workspace_bytes(1, _BOXES), dtype=torch.uint8)
    nms.use_workspace(workspace.data_ptr())
    corners = torchvision.ops.box_convert(boxes[0, :, :4], "cxcywh", "xyxy")
    best_scores, labels = scores.max(1)
    return {
        "selection and rotated NMS": timer.time(lambda _: timer.device.launch(nms)),
        "  torchvision, upright NMS alone": timer.time(
            lambda _: torchvision.ops.batched_nms(corners, best_scores, labels, threshold), capture=False
        ),
        "  memory floor of NMS": timer.memory_floor(_bytes(boxes, scores, rows)),
    }


@torch.no_grad()
def time_kernels(seconds: float) -> dict[str, Timing]:
    """Return the timings by the names of their rows in the table. Each takes about `seconds` to measure."""
    device = TorchDevice()
    torch.manual_seed(0)
    with device.active(), torch.device("cuda"):
        timer = _Timer(device, seconds)
        # Sides run from 16 to 512 pixels, evenly on a log scale, so that every level is used.
        centres, sides, angles = torch.rand(_SETS, 1, _BOXES, 5).split([2, 2, 1], -1)
        boxes = torch.cat([_SIDE * centres, 16 * 32**sides, math.pi * angles], -1)
        return _time_pooling(timer, boxes) | _time_nms(timer, boxes[0])
