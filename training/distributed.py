"""Data-parallel training under torchrun: each process takes a share of every batch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import DiffdetError

_TIMEOUT = timedelta(hours=2)  # the other processes wait while the first one validates


@contextmanager
def process_group(kind: str) -> Iterator[torch.device]:
    """Join torchrun's process group, if there is one, and yield this process's device of that `kind`."""
    if "RANK" not in os.environ:
        yield torch.device(kind)
        return
    device = torch.device(kind)
    if kind == "cuda":
        index = int(os.environ["LOCAL_RANK"])
        if index >= torch.cuda.device_count():
            raise DiffdetError("torchrun started more processes than there are GPUs; lower --nproc-per-node")
        device = torch.device(kind, index)
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def data_parallel(module: nn.Module) -> nn.Module:
    """Under torchrun, `module` with the first process's weights and gradients that are averaged over all."""
    if not distributed.is_initialized():
        return module
    # A family runs only the towers whose results it uses, so some weights get no gradient.
    return DistributedDataParallel(module, find_unused_parameters=True)


def mean_over_processes(values: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(values)
    return values / world_size()
