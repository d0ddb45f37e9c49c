"""Writes an evaluation's page and JSON."""

from dataclasses import dataclass
from pathlib import Path

from ...data.levels import ReadOptions
from ...data.ownership import OwnedFiles
from .mistakes import Mistakes
from .summary import Evaluation

PAGE, FIGURES = "eval.html", "eval.json"


@dataclass(frozen=True)
class EvaluationFiles:
    """The files of one evaluation. `folder` gets the page and the JSON, and `json` the JSON alone."""

    folder: Path | None
    json: Path | None

    def check(self) -> None:
        """Refuse files that cannot or must not be written. Call it before the evaluation."""
        owner = OwnedFiles("eval")
        if self.json:
            owner.check(self.json)
        if self.folder:
            owner.check(self.folder / PAGE, self.folder / FIGURES)

    def write(self, evaluation: Evaluation, dataset: str, read_options: ReadOptions) -> None:
        """Write the files. `read_options` say how deep images become the page's 8-bit pictures."""
        owner, predictions = OwnedFiles("eval"), evaluation.predictions
        content = {"dataset": dataset, **evaluation.to_json(), "provenance": predictions.provenance.to_json()}
        if self.folder:
            from . import page  # it loads matplotlib

            mistakes = Mistakes(evaluation.samples, predictions.results, evaluation.shown_score)
            content["mistakes"] = mistakes.to_json()
            owner.write_bytes(self.folder / PAGE, page.render(evaluation, mistakes, dataset, read_options))
            owner.write_json(self.folder / FIGURES, content)
        if self.json:
            owner.write_json(self.json, content)
