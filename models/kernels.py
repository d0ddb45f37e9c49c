"""diffdet's CUDA kernels as functions of tensors.

Unless stated otherwise, maps are FP16 NCHW in channels-last memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..plugins.kernels import FilteredRoiAlign, Kernel, MaxPool, Merge, Norm, PoolSpec, RoiAlign, StemInput


def _launch(kernel: Kernel) -> None:
    from ..plugins.loader import launch  # needs cuda-bindings, which a CPU installation lacks

    launch(kernel, torch.cuda.current_stream().cuda_stream)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _pooling(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> tuple[RoiAlign, Tensor]:
    """Return the kernel's arguments and its empty output, for contiguous maps and FP32 boxes."""
    batch, count, _ = boxes.shape
    channels = maps[0].shape[3]
    output = maps[0].new_empty(batch, count, spec.bins**2, channels)
    levels = [(level.data_ptr(), level.shape) for level in maps]
    half = {torch.float16: True, torch.float32: False}[output.dtype]
    return RoiAlign.of(spec, levels, boxes.data_ptr(), count, output.data_ptr(), half), output


def roi_align(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    """Compute `pooling.roi_align` on the GPU, for maps (batch, h, w, c) in FP16 or FP32."""
    maps, boxes = [m.contiguous() for m in maps], boxes.float().contiguous()
    kernel, output = _pooling(maps, boxes, spec)
    _launch(kernel)
    return output


def filtered_roi_align(
    maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec, narrow: Tensor, widen: Tensor, parameters: Tensor
) -> Tensor:
    """Pool the RoIs and apply `Interaction.filter` in one kernel, giving (batch, n, bins^2, c).

    `arguments.h` in `plugins` describes the layout of `narrow`, `widen` and `parameters`.
    """
    maps, boxes = [m.contiguous() for m in maps], boxes.float().contiguous()
    pooling, output = _pooling(maps, boxes, spec)
    assert narrow.stride() == widen.stride() and narrow.stride(1) == 1
    dynamic = narrow.shape[1] // pooling.channels
    _launch(FilteredRoiAlign(pooling, *map(_address, (narrow, widen, parameters)), dynamic, narrow.stride(0)))
    return output


def norm(x: Tensor, residual: Tensor | None, layer: nn.LayerNorm, relu: bool) -> Tensor:
    """Return LayerNorm(x + residual), followed by a ReLU if `relu` is set."""
    x = x.contiguous()
    if residual is not None:
        residual = residual.contiguous()
    output, width = torch.empty_like(x), x.shape[-1]
    _launch(Norm(*map(_address, (x, residual, layer.weight, layer.bias, output)), x.numel() // width, width, relu))
    return output


def merge(x: Tensor, bias: Tensor, coarser: Tensor | None) -> Tensor:
    """Return x + bias + `coarser`, a map of half the size that is upsampled to fit. This may overwrite `x`."""
    x = _channels_last(x)
    if coarser is not None:
        coarser = _channels_last(coarser)
    _launch(Merge(*map(_address, (x, bias, coarser)), *x.shape))
    return x


def max_pool(x: Tensor) -> Tensor:
    """Apply 3 x 3 max pooling with a stride of 2 and a padding of 1."""
    x = _channels_last(x)
    batch, channels, height, width = x.shape
    output = x.new_empty(batch, height // 2, width // 2, channels)
    _launch(MaxPool(x.data_ptr(), output.data_ptr(), *x.shape))
    return output.permute(0, 3, 1, 2)


def stem_input(image: Tensor, size: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Return the normalised pixels as 2 x 2 blocks of 16 channels, padded by two blocks before and one after."""
    image, size = image.contiguous(), size.contiguous()
    batch, height, width, _ = image.shape
    output = image.new_empty(batch, height // 2 + 3, width // 2 + 3, 16, dtype=torch.float16)
    _launch(StemInput(*map(_address, (image, size, mean, deviation, output)), batch, height, width))
    return output.permute(0, 3, 1, 2)
