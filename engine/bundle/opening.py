"""Opens whatever a caller names as a model, as a bundle."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ...errors import require
from .folder import Bundle, is_unexported

if TYPE_CHECKING:
    from ...models.base import Model

ModelSource: TypeAlias = "str | Path | Bundle | Model | None"


def open_model(source: ModelSource) -> Bundle:
    """Open a bundle, or make one in memory of a training run's folder, a .safetensors file or a PyTorch model.

    None is the built-in model. Use `Bundle.open` instead where graphs are needed or the folder is written to.
    """
    if isinstance(source, Bundle):
        return source
    if source is None:
        return Bundle.open()
    if isinstance(source, str | os.PathLike) and not is_unexported(Path(source)):
        return Bundle.open(source)
    require("running a model that was not exported", "torch")
    from ...models.checkpoint import read_model
    from .unexported import UnexportedBundle

    if isinstance(source, str | os.PathLike):
        return UnexportedBundle.of(read_model(Path(source)), Path(source))
    return UnexportedBundle.of(source)
