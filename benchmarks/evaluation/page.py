"""The page of `diffdet eval --out`."""

from ...data.levels import ReadOptions
from ..accuracy import METRICS
from ..report import html
from ..report.html import Html, tag
from . import pictures, plots
from .mistakes import Mistakes
from .summary import Evaluation


def _answer(evaluation: Evaluation) -> Html:
    best = evaluation.best
    if best is None:
        return tag("p", f"{evaluation.means()}. No object was found at any score.", css="answer")
    return tag(
        "p",
        f"{evaluation.means()}. The best score threshold is ",
        tag("b", f"{best.score:g}"),
        f", with a precision of {best.precision:.3f}, a recall of {best.recall:.3f} and an F1 of {best.f1:.3f}.",
        css="answer",
    )


def _classes(evaluation: Evaluation, score: float) -> Html:
    rows = []
    for name in [*evaluation.accuracy["area"].classes, None]:
        (counts,) = evaluation.scorer.curve([score], name)
        figures = [evaluation.figure(metric, name) for metric in METRICS]
        precision = f"{counts.precision:.3f}" if counts.hits + counts.false_alarms else ""
        eleven_point = evaluation.figure("ap50", name, "11-point")
        rows.append([name or "all classes", counts.objects, *figures, eleven_point, precision, f"{counts.recall:.3f}"])
    heading = ["Class", "Objects", *METRICS.values(), "AP50, 11-point", f"Precision at {score:g}", "Recall"]
    return html.table(heading, rows)


def _plots(evaluation: Evaluation, mistakes: Mistakes) -> Html:
    best_score = evaluation.best.score if evaluation.best else None
    figures = [
        (
            plots.against_score(evaluation.scorer, best_score),
            "Precision, recall and F1 of all classes together, at an IoU of 0.5. The best score is the peak of F1 "
            "after smoothing, so that it does not rest on a few objects.",
        ),
        (
            plots.precision_recall(evaluation.scorer, evaluation.accuracy["area"].classes),
            "Precision against recall at an IoU of 0.5, for the classes with the most objects.",
        ),
        (
            plots.confusion_matrix(mistakes.confusion),
            f"The confusion matrix at the score {mistakes.score:g} and an IoU of 0.5, shaded by the share of each row. "
            "The background row also holds duplicates and loose boxes.",
        ),
        (
            plots.by_size(mistakes.by_size),
            "AP by object size, as a mean over the classes that have objects of that size.",
        ),
    ]
    return tag("div", *(html.figure(png, "png", caption) for png, caption in figures), css="grid")


def _worst_images(mistakes: Mistakes, read_options: ReadOptions) -> list[Html]:
    if not mistakes.worst:
        return [tag("p", f"No image has a missed object or a false alarm at the score {mistakes.score:g}.")]
    drawn = (pictures.draw(image, read_options) for image in mistakes.worst)
    return [
        tag("p", f"The images with the most mistakes at the score {mistakes.score:g}. {pictures.KEY}"),
        *(html.details(caption, html.image(jpeg, "jpeg", caption), is_open=True) for jpeg, caption in drawn),
    ]


def render(evaluation: Evaluation, mistakes: Mistakes, dataset: str, read_options: ReadOptions) -> bytes:
    """Return the page. `read_options` say how deep images become 8-bit pictures."""
    method = "AP is the area under the precision envelope, and mAP its mean over IoU 0.5 to 0.95."
    if evaluation.resampled:
        method += " Brackets hold 95% confidence intervals, by a bootstrap over the images."
    about = [
        ("Dataset", dataset),
        ("Images", len(evaluation.samples)),
        ("Detector", evaluation.predictions.description),
    ]
    return html.page(
        f"Evaluation on {dataset}",
        [
            _answer(evaluation),
            *(tag("p", note[0].upper() + note[1:] + ".", css="warning") for note in evaluation.notes()),
            tag("h2", "By class"),
            tag("p", method),
            _classes(evaluation, mistakes.score),
            tag("h2", "Scores, classes and sizes"),
            _plots(evaluation, mistakes),
            tag("h2", "The worst images"),
            *_worst_images(mistakes, read_options),
            tag("h2", "How it was measured"),
            html.facts([*about, *evaluation.predictions.provenance.rows()]),
        ],
    )
