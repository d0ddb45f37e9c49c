"""Opens a PyTorch pickle without running what it names."""

import io
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.serialization import MAGIC_NUMBER, get_unsafe_globals_in_checkpoint, safe_globals

from ...errors import DiffdetError, first_line

# Before its ZIP file, PyTorch wrote five pickles and then the tensors' bytes. mmdetection still publishes that.
_OLDER_START = pickle.dumps(MAGIC_NUMBER, protocol=2)
_PICKLES_BEFORE_CONTENT = 3  # the magic number, a version, and the writer's byte order and sizes
_DAMAGE = (
    pickle.UnpicklingError,
    struct.error,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _Inert:
    """Stands in for every class and function that is not one of PyTorch's tensors or a plain container."""

    def __new__(cls, *_: object, **__: object) -> "_Inert":
        return object.__new__(cls)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _is_older(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OLDER_START)) == _OLDER_START


def is_pytorch(path: Path) -> bool:
    """Whether `torch.save` wrote this file, in either of its containers."""
    return path.is_file() and (_is_older(path) or zipfile.is_zipfile(path))


def _content_as_zip(path: Path) -> io.BytesIO:
    """The older container's main pickle in the newer one, the only kind whose globals PyTorch will list."""
    with path.open("rb") as file:
        for _ in range(_PICKLES_BEFORE_CONTENT + 1):
            start = file.tell()
            for _ in pickletools.genops(file):  # which reads to the pickle's end, and runs nothing
                pass
        length = file.tell() - start
        file.seek(start)
        content = file.read(length)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3")
    packed.seek(0)
    return packed


def _load_older(path: Path) -> Any:
    room = path.stat().st_size

    def place(storage: Any, _: str) -> Any:
        """PyTorch allocates what the pickle asks for, and does not check that the file then fills it."""
        nonlocal room
        room -= storage.nbytes()
        if room < 0:
            raise ValueError("its tensors are larger than the file")
        return storage.fill_(0)

    with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(_content_as_zip(path))]):
        return torch.load(path, map_location=place, weights_only=True, mmap=False)


def _load_zip(path: Path) -> Any:
    """The file is mapped, so an optimiser's state is never read."""
    with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A checkpoint's weights, without any "module." prefix, and the whole of what surrounds them."""
    try:
        content = _load_older(path) if _is_older(path) else _load_zip(path)
    except _DAMAGE as error:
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
