"""The files of a training run, and when each is written."""

import logging
import time
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from ..data.files import write_bytes
from ..data.progress import progress_hidden
from ..errors import DiffdetError
from ..models.base import Model
from ..models.checkpoint import CHECKPOINT_FILE, WEIGHTS_FILE, Checkpoint
from .evaluation import Evaluation
from .history import LOSSES, History, Row
from .optimizer import Optimizer

log = logging.getLogger(__name__)
BEST_FILE = "best.safetensors"


def check_new(folder: Path) -> None:
    """Refuse to start a run where it would replace another's weights or a user's files."""
    if any((folder / name).exists() for name in (CHECKPOINT_FILE, WEIGHTS_FILE, BEST_FILE)):
        raise DiffdetError(f"{folder} already holds a model; pass --resume or use a new --out")
    History(folder, []).check_writable()


class Recorder:
    """Logs a run's progress, validates its model, and writes its checkpoints and weights.

    Args:
        start: the checkpoint that the run starts from. Its model is the one being trained.
        settings: the recipe and the inputs, which are stored with all weights.
        length: the run's last iteration.
    """

    def __init__(
        self,
        folder: Path,
        start: Checkpoint,
        optimizer: Optimizer,
        settings: dict[str, object],
        length: int,
        evaluation: Evaluation | None,
    ) -> None:
        self._folder, self._model, self._optimizer = folder, start.model, optimizer
        self._settings, self._length, self._evaluation = settings, length, evaluation
        self._history = History(folder, start.progress.get("history", []))
        self._first_iteration = start.progress["iteration"]
        self._earlier_seconds = self._history.rows[-1]["seconds"] if self._history.rows else 0.0
        self._started_at = self.saved_at = time.monotonic()
        self._scored: tuple[int, Model] | None = None

    def begin(self) -> None:
        """Write a first checkpoint, so that an unwritable folder shows now and not minutes in."""
        self.save(self._first_iteration)
        if self._evaluation:
            self._evaluation.announce(self._model)
        finished = self._folder / WEIGHTS_FILE
        if finished.exists() and self._first_iteration < self._length:
            # The run is being lengthened. Until it ends again, its folder must stand for its latest checkpoint.
            kept = finished.with_stem(f"{finished.stem}-{Checkpoint.read(finished).progress['iteration']}")
            finished.rename(kept)
            log.info("the weights that the run ended with before are kept as %s", kept)

    def report(self, iteration: int, learning_rate: float, losses: list[float]) -> None:
        """Log the mean losses since the last report, and the time left at the pace so far."""
        elapsed = time.monotonic() - self._started_at
        left = elapsed / (iteration - self._first_iteration) * (self._length - iteration)
        row: Row = {"iteration": iteration, "seconds": round(self._earlier_seconds + elapsed, 1)}
        self._history.rows.append({**row, "learning_rate": learning_rate, **dict(zip(LOSSES, losses, strict=False))})
        self._history.write_log()
        named = ", ".join(f"{name} {loss:.3f}" for name, loss in zip(LOSSES.values(), losses, strict=False))
        with progress_hidden():
            log.info("%d/%d: losses: %s; %s left", iteration, self._length, named, tqdm.format_interval(left))

    def validate(self, iteration: int) -> None:
        """Measure the model on `val` after a report, and keep its weights if they are the best so far."""
        if not self._evaluation or not self._evaluation.val:
            return
        result, row = self._evaluation.validate(self._model), self._history.rows[-1]
        row.update({f"val_{name}": value for name, value in asdict(result).items() if name != "objects"})
        is_best = self._history.best is row
        with progress_hidden():
            verdict = ", the best so far" if is_best else ""
            log.info("%d/%d: val AP50 %.1f, mAP %.1f%s", iteration, self._length, result.ap50, result.map, verdict)
            if is_best:
                self._write_weights(BEST_FILE, iteration)
        self._history.write_log()
        self.save(iteration)  # or a resumed run would not know how good the best weights are

    def save(self, iteration: int) -> None:
        """Write the checkpoint that `--resume` goes on from, and the plot."""
        progress = {**self._settings, "iteration": iteration, "history": self._history.rows}
        checkpoint = Checkpoint(self._model, progress, self._optimizer.moments())
        write_bytes(self._folder / CHECKPOINT_FILE, checkpoint.to_bytes())
        if self._history.rows:
            self._history.write_plot()
        self.saved_at = time.monotonic()

    def finish(self) -> None:
        self.save(self._length)
        self._write_weights(WEIGHTS_FILE, self._length)
        best = self._history.best
        if best:
            path = self._folder / BEST_FILE
            log.info("the best mAP on val was %.1f, at iteration %d: %s", best["val_map"], best["iteration"], path)

    def _write_weights(self, name: str, iteration: int) -> None:
        if self._scored is None or self._scored[0] != iteration:
            self._scored = iteration, self._evaluation.with_best_score(self._model) if self._evaluation else self._model
        checkpoint = Checkpoint(self._scored[1], {**self._settings, "iteration": iteration})
        write_bytes(self._folder / name, checkpoint.to_bytes())
