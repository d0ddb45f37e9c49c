"""A run's record of losses and validation accuracy, as a CSV file and a plot."""

import csv
import io
import logging
from pathlib import Path

from ..benchmarks.report import figures
from ..data.ownership import OwnedFiles
from ..errors import DiffdetError

log = logging.getLogger(__name__)
LOG_FILE, PLOT_FILE = "log.csv", "log.png"
LOSSES = {"class_loss": "class", "l1_loss": "L1", "overlap_loss": "overlap", "teacher_loss": "teacher"}
ACCURACIES = {"val_ap50": "AP50", "val_ap75": "AP75", "val_map": "mAP"}
_COLUMNS = ("iteration", "seconds", "learning_rate", *LOSSES, *ACCURACIES)

Row = dict[str, float]
"""Values by column. Only some rows have accuracies."""


class History:
    """The rows are stored in the checkpoint, so a resumed run's files go on from the iteration that it resumes."""

    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self.rows, self._folder, self._owner = rows, folder, OwnedFiles("train")

    @property
    def best(self) -> Row | None:
        """The earliest row with the highest validation mAP."""
        return max((row for row in self.rows if "val_map" in row), key=lambda row: row["val_map"], default=None)

    def check_writable(self) -> None:
        self._owner.check(self._folder / LOG_FILE, self._folder / PLOT_FILE)

    def write_log(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, _COLUMNS)
        writer.writeheader()
        writer.writerows({column: f"{value:.7g}" for column, value in row.items()} for row in self.rows)
        self._write(LOG_FILE, text.getvalue().encode())

    def write_plot(self) -> None:
        panels = [("training loss", LOSSES)]
        if self.best:
            panels.append(("accuracy on val (%)", ACCURACIES))
        with figures.styled_figure(figures.COLUMN_INCHES * len(panels)) as figure:
            for axes, (title, columns) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
                for (column, label), colour, marker in zip(
                    columns.items(), figures.COLOURS, figures.MARKERS, strict=False
                ):
                    rows = [row for row in self.rows if column in row]
                    if rows:
                        points = [row["iteration"] for row in rows], [row[column] for row in rows]
                        axes.plot(*points, color=colour, marker=marker, markevery=1 + len(rows) // 12, label=label)
                axes.set(xlabel="iteration", ylabel=title)
                axes.set_xlim(left=0)
                axes.legend()
        self._write(PLOT_FILE, figures.save(figure, dpi=200))

    def _write(self, name: str, content: bytes) -> None:
        try:
            self._owner.write_bytes(self._folder / name, content)
        except DiffdetError as error:  # a log that was saved from a spreadsheet must not end hours of training
            log.warning("%s", error)
