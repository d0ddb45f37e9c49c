"""Watch noisy boxes converge on ships in a simulated radar scene."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("demo"),
        metavar="DIR",
        help="the folder for the animation, the pictures and the report (default: demo)",
    )
    options.add_model(parser)


def run(args: Namespace) -> None:
    from ..benchmarks.demo import ships
    from ..benchmarks.report import files
    from ..data.ownership import OwnedFiles

    owner = OwnedFiles("demo")
    owner.check(*(args.out / name for name in ships.FILES))
    with options.open_detector(args) as detector:
        scene = ships.SceneDemo(detector)
    print(f"A simulated radar scene with {len(scene.ships)} ships (not real imagery); {detector}")
    print(*scene.lines(), sep="\n")
    scene.write(owner, args.out)
    if scene.animation:
        print(f"See {args.out / ships.ANIMATION} to watch the noisy boxes converge.\n", flush=True)
    else:
        print(f"See {args.out / ships.SHEET}. An animation needs an exported model that has steps.\n", flush=True)

    if ships.SHIP not in detector.classes:
        print(f"This model has no class '{ships.SHIP}', so its accuracy was not measured.")
        return
    result = ships.measure(args.model, detector, args.command_line)
    files.write(result, owner, args.out)
    print(*ships.steps_table(result).lines(), f"See {args.out / files.PAGE} for the plots.", sep="\n")
