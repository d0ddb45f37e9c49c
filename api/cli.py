"""The `diffdet` command."""

import argparse
import difflib
import io
import logging
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from .commands import (
    bench,
    build,
    calibrate,
    compare,
    demo,
    detect,
    doctor,
    evaluate,
    export,
    options,
    package,
    report,
    train,
    verify,
)
from .data.addresses import without_passwords
from .errors import DiffdetError

_COMMANDS_BY_JOB = {
    "get started": {"demo": demo, "doctor": doctor},
    "detect": {"detect": detect},
    "measure": {"eval": evaluate, "report": report, "bench": bench, "compare": compare},
    "make a model": {"train": train, "export": export},
    "deploy": {"calibrate": calibrate, "build": build, "verify": verify, "package": package},
}
_COMMANDS = {name: module for modules in _COMMANDS_BY_JOB.values() for name, module in modules.items()}


class _Parser(argparse.ArgumentParser):
    """Raises `DiffdetError` for a mistake, so that it is reported in one line like any other."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Before Python 3.14, argparse takes "-20,0" and "-1e3" for options. None of ours starts with a digit.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise DiffdetError(f"{without_passwords(message)}; see '{self.prog} --help'") from None


class _Version(argparse.Action):
    """Looks the version up only when it is asked for. argparse's "version" action needs it for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:  # type: ignore[override]
        from . import __version__

        print(parser.prog, __version__)
        parser.exit()


def _command_list() -> str:
    """Return the commands grouped by job, which argparse cannot do in its help."""
    lines = []
    for job, modules in _COMMANDS_BY_JOB.items():
        lines += [f"{job}:", *(f"  {name:<11}{module.__doc__}" for name, module in modules.items()), ""]
    lines.append("Start with 'diffdet demo'. 'diffdet COMMAND --help' lists a command's options.")
    return "\n".join(lines)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="diffdet",
        description="Train, export and run diffusion object detectors.",
        epilog=_command_list(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", help="one of the commands below")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run, parser=command)
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line that is not empty. A mistake in it points to the help that covers it."""
    parser, name = build_parser(), words[0]
    if name not in _COMMANDS and not name.startswith("-"):
        similar = difflib.get_close_matches(name.lower(), _COMMANDS, n=1)
        hint = f" (did you mean '{similar[0]}'?)" if similar else ""
        parser.error(f"'{name}' is not a command{hint}")
    args, unknown = parser.parse_known_args(words)
    if "--model" in unknown and "bundle" in args:
        args.parser.error(f"give the model without --model, as in 'diffdet {name} BUNDLE'")
    if unknown:
        args.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.command_line = shlex.join(["diffdet", *map(without_passwords, words)])
    return args


class _Terminated(KeyboardInterrupt):
    """SIGTERM, with which service managers and containers stop a program. It is handled as Ctrl-C is."""


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Raise `_Terminated` on SIGTERM inside the block. Only the main thread can handle signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process = os.getpid()

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends the program at once
        if os.getpid() != process:  # a forked worker must not clean up after its parent
            signal.raise_signal(signal.SIGTERM)
        raise _Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit code."""
    words = sys.argv[1:] if argv is None else argv
    if not words:
        build_parser().print_help()
        return 2
    # Silence OpenCV, since diffdet reports a bad file itself, in one line.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    logging.getLogger("trackers").setLevel(logging.ERROR)  # it warns at every frame that has little texture
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for letters that the terminal's encoding lacks
    log, handler = logging.getLogger("diffdet"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        args = _parse(words)
        with _sigterm_as_interrupt():
            return args.run(args) or 0
    except BrokenPipeError:
        return 141
    except (DiffdetError, OSError) as error:
        options.print_error(error)
        return 2
    except KeyboardInterrupt as interrupt:
        print("diffdet: interrupted", file=sys.stderr)
        return 143 if isinstance(interrupt, _Terminated) else 130
    finally:
        log.removeHandler(handler)
