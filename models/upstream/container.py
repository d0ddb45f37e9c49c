"""Opens a PyTorch pickle without running what it names."""

import io
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.serialization import MAGIC_NUMBER, get_unsafe_globals_in_checkpoint, safe_globals

from ...errors import DiffdetError, first_line

# PyTorch's legacy container is five pickles and then the tensors' bytes. mmdetection still publishes files in it.
_LEGACY_START = pickle.dumps(MAGIC_NUMBER, protocol=2)
_PICKLES_BEFORE_CONTENT = 3  # the magic number, a version, and the writer's byte order and sizes
_LOAD_ERRORS = (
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


def _is_legacy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LEGACY_START)) == _LEGACY_START


def is_pytorch(path: Path) -> bool:
    """Return whether `torch.save` wrote this file, in either of its containers."""
    return path.is_file() and (_is_legacy(path) or zipfile.is_zipfile(path))


def _content_as_zip(path: Path) -> io.BytesIO:
    """Return a legacy file's main pickle inside a ZIP container, the only kind whose globals PyTorch can list."""
    with path.open("rb") as file:
        for _ in range(_PICKLES_BEFORE_CONTENT + 1):
            start = file.tell()
            for _ in pickletools.genops(file):  # this reads to the pickle's end, and runs nothing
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


def _load_legacy(path: Path) -> object:
    bytes_left = path.stat().st_size

    def check_storage(storage: Any, _: str) -> Any:  # PyTorch's types for a storage lack fill_
        """Refuse storages that exceed the file's size, and zero the others.

        PyTorch allocates whatever the pickle asks for, and does not check that the file then fills it.
        """
        nonlocal bytes_left
        bytes_left -= storage.nbytes()
        if bytes_left < 0:
            raise ValueError("its tensors are larger than the file")
        return storage.fill_(0)

    with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(_content_as_zip(path))]):
        return torch.load(path, map_location=check_storage, weights_only=True, mmap=False)


def _load_zip(path: Path) -> object:
    """Load a ZIP container by mapping it, so that an optimiser's state is never read."""
    with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _is_state_dict(weights: object) -> TypeGuard[dict[str, Tensor]]:
    if not isinstance(weights, dict) or not weights:
        return False
    return all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in weights.items())


def load(path: Path) -> tuple[dict[str, Tensor], object]:
    """Return a checkpoint's weights, without any "module." prefix, and the file's whole content."""
    try:
        content = _load_legacy(path) if _is_legacy(path) else _load_zip(path)
    except _LOAD_ERRORS as error:
        cause: BaseException = error
        if isinstance(error, pickle.UnpicklingError) and error.__context__:
            cause = error.__context__  # PyTorch wraps the real cause in general advice
        raise DiffdetError(f"{path} is damaged or unsafe to open ({first_line(cause)}); download it again") from error
    weights = content.get("state_dict", content.get("model", content)) if isinstance(content, dict) else None
    if not _is_state_dict(weights):
        raise DiffdetError(f"{path} holds no weights under 'state_dict' or 'model'; name a detector's checkpoint")
    while all(key.startswith("module.") for key in weights):
        weights = {key.removeprefix("module."): tensor for key, tensor in weights.items()}
    return dict(weights), content
