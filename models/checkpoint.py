"""diffdet's own checkpoints: safetensors files that carry their model's specification."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import DiffdetError, first_line
from .base import Model
from .families import build_model
from .spec import ModelSpec
from .upstream.container import is_pytorch

log = logging.getLogger(__name__)

FORMAT = 2
"""Format 1 differs only in lacking fields of the specification, whose defaults are what its models did."""
WEIGHTS_FILE = "model.safetensors"
"""A bundle's weights, and a training run's last ones once it has finished."""
CHECKPOINT_FILE = "checkpoint.safetensors"
"""What a training run saves as it goes."""
_TRAINER_PREFIX = "trainer."


def _weights_in(folder: Path) -> Path:
    """Return the weights file that a bundle's or a training run's folder stands for."""
    if (folder / WEIGHTS_FILE).is_file():
        return folder / WEIGHTS_FILE
    if (folder / CHECKPOINT_FILE).is_file():
        log.info("the run in %s has not finished, so its latest %s is used", folder, CHECKPOINT_FILE)
        return folder / CHECKPOINT_FILE
    raise DiffdetError(f"{folder} holds neither {WEIGHTS_FILE} nor {CHECKPOINT_FILE}; name a checkpoint file")


@dataclass
class Checkpoint:
    """A model and, during training, what is needed to resume: `progress` as JSON, and the `trainer`'s tensors."""

    model: Model
    progress: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Tensor] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        tensors = {**self.model.state_dict(), **{_TRAINER_PREFIX + key: value for key, value in self.trainer.items()}}
        header = {"format": FORMAT, "spec": asdict(self.model.spec), "progress": self.progress}
        return save({key: _compact(value) for key, value in tensors.items()}, {"diffdet": json.dumps(header)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read a checkpoint file, or the weights in a bundle's or a training run's folder."""
        path = _weights_in(path) if path.is_dir() else path
        if not path.is_file():
            raise DiffdetError(f"the checkpoint {path} does not exist; check the path")
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["diffdet"])
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if header["format"] not in (1, FORMAT):
                raise DiffdetError(f"{path} has checkpoint format {header['format']}; upgrade diffdet to read it")
            model = build_model(ModelSpec.from_dict(header["spec"]))
            trainer = {}
            for key in list(tensors):
                if key.startswith(_TRAINER_PREFIX):
                    trainer[key.removeprefix(_TRAINER_PREFIX)] = tensors.pop(key)
            model.load_state_dict(tensors)
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DiffdetError(
                f"{path} is damaged or not a checkpoint ({first_line(error)}); "
                "use a whole .safetensors from 'diffdet train' or a .pth from PyTorch"
            ) from error
        return cls(model.eval(), header["progress"], trainer)


def read_model(path: Path, config: Path | None = None) -> Model:
    """Read the model in a checkpoint.

    Args:
        path: a checkpoint of diffdet's or of the authors', or a folder. A folder stands for its model.safetensors,
            or for the checkpoint.safetensors of a training run that has not finished.
        config: the configuration file for one of the authors' checkpoints.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        DiffdetError: the file is missing or damaged, or holds a model or a setting that is not supported.
    """
    if is_pytorch(path):
        from .upstream.reader import read_upstream

        return read_upstream(path, config)
    model = Checkpoint.read(path).model
    if config:
        raise DiffdetError(f"{path} carries its own settings; leave out --config")
    return model


def _compact(tensor: Tensor) -> Tensor:
    """Return a tensor in float16 if that loses nothing, and otherwise unchanged."""
    tensor = tensor.detach().cpu().contiguous()
    exact = tensor.dtype == torch.float32 and torch.equal(tensor.half().float(), tensor)
    return tensor.half() if exact else tensor
