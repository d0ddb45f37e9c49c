"""Opens a PyTorch pickle without running what it names."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ...errors import DiffdetError, first_line


class _Inert:
    """Stands in for every class and function that is not one of PyTorch's tensors or a plain container."""

    def __new__(cls, *_: object, **__: object) -> "_Inert":
        return object.__new__(cls)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A checkpoint's weights, without any "module." prefix, and the whole of what surrounds them.

    The file is mapped, so an optimiser's state is never read.
    """
    try:
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, KeyError, IndexError) as error:
        cause = first_line(
            error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        )
        raise DiffdetError(f"{path} is damaged or unsafe to open ({cause}); download it again") from error
    weights = content.get("state_dict", content.get("model", content)) if isinstance(content, dict) else None
    if (
        not isinstance(weights, dict)
        or not weights
        or not all(isinstance(k, str) and isinstance(t, Tensor) for k, t in weights.items())
    ):
        raise DiffdetError(f"{path} holds no weights under 'state_dict' or 'model'; name a detector's checkpoint")
    while all(key.startswith("module.") for key in weights):
        weights = {key.removeprefix("module."): tensor for key, tensor in weights.items()}
    return dict(weights), content
