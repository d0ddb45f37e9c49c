"""Find the ships in a simulated radar scene, draw each step, and report the trade-off."""

import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from . import options

_STEPS, _REPORTED = (1, 2, 4), 5


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    options.add_model(parser)


def run(args: Namespace) -> None:
    import numpy as np

    from ..benchmarks.report import files, summary, sweep
    from ..data.drawing import annotate, contact_sheet, encode, write_picture
    from ..data.labels.sample import LabelledObject, Sample
    from ..data.ownership import OwnedFiles
    from ..data.simulation import radar_scene
    from ..geometry.average_precision import HIT, match

    owner = OwnedFiles("demo")
    owner.check(*(args.out / name for name in ("scene.png", "steps.png", "detections.json", *files.NAMES)))
    image, ships = radar_scene()
    with options.open_detector(args) as detector:
        counts = _STEPS if detector.settings().manifest.timesteps else _STEPS[:1]
        steps = list(detector.steps(image, steps=counts[-1]))
    print(f"A simulated radar scene with {len(ships)} ships (not real imagery); {detector}")
    panels = {"simulated scene": image}
    for number, found in enumerate(steps, 1):
        hits = (match(found.boxes, ships, np.zeros(len(ships), bool), 0.5) == HIT).sum()
        print(f"step {number}: {hits} of {len(ships)} ships found, {len(found) - hits} other detections")
        panels[f"simulated scene, step {number}"] = annotate(image, found)
    owner.write_bytes(args.out / "scene.png", encode(panels.pop("simulated scene"), ".png"))
    owner.write_bytes(args.out / "steps.png", encode(contact_sheet(panels), ".png"))
    owner.write_json(args.out / "detections.json", {"simulated": True, "detections": steps[-1].to_records()})

    with tempfile.TemporaryDirectory() as scratch:
        samples = []
        for seed in range(1, 1 + _REPORTED):
            scene, ships = radar_scene(256, 256, seed)
            write_picture(path := Path(scratch, f"simulated-{seed}.png"), scene)
            samples.append(Sample.of(path, [LabelledObject(box, "ship") for box in ships]))
        if "ship" in detector.classes:
            request = sweep.Request(
                models=[args.model],
                backend=detector.backend,
                precisions=[detector.precision],
                ensembles=["all"],
                seeds=range(2),
                seconds=0.2,
                command=args.command_line,
            )
            result = replace(sweep.run(samples, "simulated scenes", request), folder="a temporary folder")
            files.write(result, owner, args.out)
            print(*summary.answers(result), f"See {args.out / files.PAGE}", sep="\n")
    print(f"See {args.out / 'steps.png'}")
