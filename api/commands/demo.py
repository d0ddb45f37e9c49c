"""Find the ships in a simulated radar scene, and draw each step."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import options

_STEPS = 4


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    options.add_model(parser)


def run(args: Namespace) -> None:
    import numpy as np

    from ..data.drawing import annotate, contact_sheet, write_picture
    from ..data.files import write_json
    from ..data.simulation import radar_scene
    from ..geometry.precision import HIT, judge

    image, ships = radar_scene()
    with options.open_detector(args) as detector:
        steps = list(detector.steps(image, steps=_STEPS))
    print(f"A simulated radar scene with {len(ships)} ships (not real imagery); {detector}")
    panels = {"simulated scene": image}
    for number, found in enumerate(steps, 1):
        hits = (judge(found.boxes, ships, np.zeros(len(ships), bool), 0.5) == HIT).sum()
        print(f"step {number}: {hits} of {len(ships)} ships found, {len(found) - hits} other detections")
        panels[f"simulated scene, step {number}"] = annotate(image, found)
    write_picture(args.out / "scene.png", panels.pop("simulated scene"))
    write_picture(args.out / "steps.png", contact_sheet(panels))
    write_json(args.out / "detections.json", {"simulated": True, "detections": steps[-1].to_records()})
    print(f"See {args.out / 'steps.png'}")
