"""Say what this machine can run, and how to get the rest."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings to this file")


def run(args: Namespace) -> None:
    from ..benchmarks import machine
    from ..data.ownership import OwnedFiles
    from ..diagnostics import doctor

    owner = OwnedFiles("doctor")
    if args.json:
        owner.check(args.json)
    findings = []
    for finding in doctor.examine():
        findings.append(finding._asdict())
        print(f"{'ok' if finding.works else '--'}  {finding.subject:<22}{finding.detail}", flush=True)
        if finding.command:
            print(f"{'':<26}run: {finding.command}")
    if args.json:
        owner.write_json(args.json, {"machine": machine.describe(), "findings": findings})
