"""Upstream's recordings, and the checkpoints that they were made with."""

import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def make_checkpoint(shared, tmp_path_factory):
    made = {}

    def make(case):
        if case not in made:
            made[case] = tmp_path_factory.mktemp("checkpoint") / f"{case}.pth"
            subprocess.run(
                [sys.executable, shared / "parity/make_checkpoint.py", shared / "parity" / case, made[case]], check=True
            )
        return made[case]

    yield make
    for path in made.values():
        path.unlink()
