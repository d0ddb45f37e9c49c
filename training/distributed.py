"""Data-parallel training under torchrun: each process takes a share of every batch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn

from ..errors import DiffdetError


@contextmanager
def joined(kind: str) -> Iterator[torch.device]:
    """Join torchrun's process group, if there is one, and yield this process's device of that `kind`."""
    if "RANK" not in os.environ:
        yield torch.device(kind)
        return
    device = torch.device(kind)
    if kind == "cuda":
        if (index := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise DiffdetError("torchrun started more processes than there are GPUs; lower --nproc-per-node")
        torch.cuda.set_device(device := torch.device(kind, index))
    distributed.init_process_group("nccl" if kind == "cuda" else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def place() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def share_weights(model: nn.Module) -> None:
    """Give every process the first one's weights. None returns until all have come here."""
    if distributed.is_initialized():
        for tensor in model.state_dict().values():
            distributed.broadcast(first := tensor.contiguous(), 0)
            tensor.copy_(first)
        distributed.barrier()


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if distributed.is_initialized():
        distributed.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]).div_(place()[1]))
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
