"""Put results of bench or report side by side, and show what differs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="two or more JSON files from 'bench --json' or from 'report'; the first is the reference",
    )
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")


def run(args: Namespace) -> None:
    from ..benchmarks.saved_results import compare

    tables = [table.markdown().split("\n") if args.markdown else table.lines() for table in compare(args.files)]
    print("\n\n".join("\n".join(map(options.printable, lines)) for lines in tables))
