"""The `diffdet` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .commands import bench, build, calibrate, demo, detect, doctor, evaluate, export, options, report, train, verify
from .errors import DiffdetError

_COMMANDS = {
    "demo": demo,
    "detect": detect,
    "eval": evaluate,
    "report": report,
    "bench": bench,
    "train": train,
    "export": export,
    "calibrate": calibrate,
    "build": build,
    "verify": verify,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DiffdetError(f"{message}; see '{self.prog} --help'")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="diffdet", description="Train, export and run diffusion object detectors.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # diffdet names a bad file itself, in one line.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the terminal's encoding lacks
    log, handler = logging.getLogger("diffdet"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        args = build_parser().parse_args(argv)
        return args.run(args) or 0
    except BrokenPipeError:
        return 141
    except (DiffdetError, OSError) as error:
        options.report(error)
        return 2
    except KeyboardInterrupt:
        print("diffdet: interrupted", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
