"""Each kernel at the reference job's size, beside torchvision's operator and its memory floor."""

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
_SETS = 8  # different inputs in turn, so that a launch does not find them all in the L2 cache


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@torch.no_grad()
def time_kernels(seconds: float) -> dict[str, Timing]:
    """A floor is the time to copy as many bytes as the kernel must read and write, at the measured bandwidth."""
    device, spec = TorchDevice(), PoolSpec()
    torch.manual_seed(0)

    def timed(work: Callable[[int], object], capture: bool = True) -> Timing:
        def every_set() -> None:
            for index in range(_SETS):
                work(index)

        every_set()
        replay = device.capture(every_set).replay if capture else every_set

        def run() -> None:
            replay()
            device.synchronize()

        return measure(run, seconds, _SETS)

    with device.active(), torch.device("cuda"):
        source, target = torch.randn(2, 64 << 20)
        per_byte = timed(lambda _: target.copy_(source)).median / _bytes(source, target)

        def floor(count: int) -> Timing:
            return Timing(*[count * per_byte] * 3, 0)  # type: ignore[arg-type,call-arg]

        maps = [[torch.randn(1, _SIDE // s, _SIDE // s, _WIDTH).half() for s in spec.strides] for _ in range(_SETS)]
        planes = [[m.permute(0, 3, 1, 2).contiguous() for m in levels] for levels in maps]
        # Sides from 16 to 512 pixels, evenly on a log scale, so that every level is used.
        centres, sides, angles = torch.rand(_SETS, 1, _BOXES, 5).split([2, 2, 1], -1)
        boxes = torch.cat([_SIDE * centres, 16 * 32**sides, math.pi * angles], -1)
        touched = len(taps(maps[0], *flatten_boxes(boxes[0]), spec, (2, 2))[0].unique()) * 2 * _WIDTH
        pooled = _bytes(kernels.roi_align(maps[0], boxes[0], spec))
        results = {
            "rotated RoIAlign": timed(lambda i: kernels.roi_align(maps[i], boxes[i], spec)),
            "  torchvision, upright, by level": timed(
                lambda i: torchvision_pooling(planes[i], boxes[i], spec, False), False
            ),
            "  memory floor of RoIAlign": floor(touched + pooled),
        }

        scores, rows = torch.rand(_BOXES, _CLASSES), torch.empty(_BOXES, 7)
        nms = Nms(boxes=boxes.data_ptr(), scores=scores.data_ptr(), detections=rows.data_ptr(), threshold=0.6)
        nms.steps, nms.batch, nms.boxes_per_step, nms.classes = 1, 1, _BOXES, _CLASSES
        workspace = torch.empty(Nms.workspace_bytes(1, _BOXES), dtype=torch.uint8)
        nms.use_workspace(workspace.data_ptr())
        upright = torchvision.ops.box_convert(boxes[0, 0, :, :4], "cxcywh", "xyxy"), *scores.max(1), 0.6
        return results | {
            "selection and rotated NMS": timed(lambda _: device.launch(nms)),
            "  torchvision, upright NMS alone": timed(lambda _: torchvision.ops.batched_nms(*upright), False),
            "  memory floor of NMS": floor(_bytes(boxes[0], scores, rows)),
        }
