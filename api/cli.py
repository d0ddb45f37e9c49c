"""The `diffdet` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from .commands import bench, build, demo, detect, evaluate, export, train
from .commands.options import report
from .errors import DiffdetError

_COMMANDS = {
    "demo": demo,
    "detect": detect,
    "eval": evaluate,
    "bench": bench,
    "train": train,
    "export": export,
    "build": build,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DiffdetError(f"{message}; see '{self.prog} --help'")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="diffdet", description="Train, export and run diffusion object detectors.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)

    log, handler = logging.getLogger("diffdet"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        args = parser.parse_args(argv)
        return args.run(args) or 0
    except BrokenPipeError:
        return 141
    except (DiffdetError, OSError) as error:
        report(error)
        return 2
    except KeyboardInterrupt:
        print("diffdet: interrupted", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
