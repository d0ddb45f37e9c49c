"""Finds the ships in simulated radar scenes: step by step in one scene, and for AP in many."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.drawing import annotate, contact_sheet, encode_image, write_picture
from ...data.labels.sample import LabelledObject, Sample
from ...data.ownership import OwnedFiles
from ...data.results import Detections
from ...data.simulation import radar_scene
from ...engine.bundle import GRAPHS
from ...engine.detector import Detector
from ...errors import plural
from ...geometry.average_precision import HIT, match
from ..report import files, summary, sweep
from ..report.results import Sweep
from ..tables import Table
from .animation import animate
from .trajectory import record_steps

SHIP = "ship"
STEPS = 4
SCENES = 60  # with about 4 ships each, which puts a difference in mAP within about one point
SCENE, SHEET, DETECTIONS, ANIMATION = "scene.png", "steps.png", "detections.json", "steps.gif"
FILES = (SCENE, SHEET, DETECTIONS, ANIMATION, *files.NAMES)
_FOOTNOTE = "Simulated radar scene. Pauses show the model's real boxes; motion is interpolated. Faint boxes score low."


class SceneDemo:
    """The detections after each step in one simulated scene, and their pictures."""

    def __init__(self, detector: Detector) -> None:
        self.image, self.ships = radar_scene()
        settings = detector.settings()
        has_steps = bool(settings.manifest.timesteps)
        self.detections = list(detector.steps(self.image, steps=STEPS if has_steps else 1))
        self.animation: bytes | None = None
        if has_steps and detector.bundle.has(GRAPHS["head"]):
            self.animation = animate(self.image, record_steps(detector, self.image, STEPS), settings.score, _FOOTNOTE)

    def _count(self, detections: Detections) -> str:
        hits = int((match(detections.boxes, self.ships, np.zeros(len(self.ships), bool), 0.5) == HIT).sum())
        return f"{hits} of {len(self.ships)} ships found, {plural(len(detections) - hits, 'other detection')}"

    def lines(self) -> list[str]:
        """Return a line for each step, which counts the ships that it found at an IoU of 0.5."""
        return [f"step {number}: {self._count(detections)}" for number, detections in enumerate(self.detections, 1)]

    def write(self, owner: OwnedFiles, folder: Path) -> None:
        panels = {
            f"simulated scene, step {number}": annotate(self.image, detections)
            for number, detections in enumerate(self.detections, 1)
        }
        owner.write_bytes(folder / SCENE, encode_image(self.image, ".png"))
        owner.write_bytes(folder / SHEET, encode_image(contact_sheet(panels), ".png"))
        owner.write_json(folder / DETECTIONS, {"simulated": True, "detections": self.detections[-1].to_records()})
        if self.animation:
            owner.write_bytes(folder / ANIMATION, self.animation)


def _write_scenes(folder: Path) -> Sequence[Sample]:
    samples = []
    for seed in range(1, SCENES + 1):  # 0 is the scene that is animated
        image, ships = radar_scene(256, 384, seed)
        path = folder / f"simulated-{seed}.png"
        write_picture(path, image)
        samples.append(Sample.of(path, [LabelledObject(box, SHIP) for box in ships]))
    return samples


def measure(model: Path | None, detector: Detector, command: str | None = None) -> Sweep:
    """Measure AP and latency at 1, 2 and 4 steps, with the default boxes and a third of them.

    `detector` is `model` opened. It tells the back end, the precision and the defaults, and may be closed by now.
    """
    defaults = detector.settings()
    request = sweep.Request(
        models=[model],
        backend=detector.backend,
        precisions=[detector.precision],
        boxes=[] if defaults.manifest.learnt_boxes else [max(1, defaults.boxes // 3), defaults.boxes],
        ensembles=[defaults.ensemble],
        seeds=range(2),
        seconds=0.3,
        command=command,
    )
    with tempfile.TemporaryDirectory() as folder:
        result = sweep.run(_write_scenes(Path(folder)), "simulated scenes", request)
    return replace(result, folder="a temporary folder")


def steps_table(result: Sweep) -> Table:
    """Return mAP by steps at the default boxes. Unlike AP50, it tells a tight box from a loose one."""
    settings = {point: point.setting for point in result.points if point.setting}
    boxes = max(setting.boxes for setting in settings.values())
    rows = []
    for point, setting in settings.items():
        if setting.boxes != boxes:
            continue
        gain = result.gain(point, "map")
        against_one_step = ["", ""] if gain is None else [f"{gain:+.1f}", summary.verdict(result, gain)]
        figures = [f"{point.mean('ap50'):.1f}", f"{point.interval('map'):.1f}"]
        rows.append([str(setting.steps), f"{point.latency.median:.1f}", *figures, *against_one_step])
    ships = result.points[0].seeds[0].mean.objects
    return Table(
        f"Accuracy by steps, on {result.images} more simulated scenes with {ships} ships:",
        ["steps", "ms/image", "AP50", "mAP", "mAP gain over 1 step", ""],
        rows,
        "mAP averages IoU 0.5 to 0.95, so it rewards tight boxes. Brackets hold 95% intervals.",
    )
