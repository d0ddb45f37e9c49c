"""Writes that lose nothing: drafts, mount points, and files that are somebody else's."""

import shutil
import signal
import subprocess
import sys

import pytest
from diffdet import DiffdetError
from diffdet.data.files import atomic_output, is_empty_folder, remove_stale_drafts, scratch_near
from diffdet.data.ownership import OwnedFiles


def test_a_command_replaces_its_own_file_even_in_a_copied_folder(tmp_path):
    OwnedFiles("eval").write_json(tmp_path / "a" / "ap.json", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    OwnedFiles("eval").write_json(tmp_path / "b" / "ap.json", 2)
    assert (tmp_path / "b" / "ap.json").read_text() == "2\n"


@pytest.mark.parametrize("origin", ["user", "edited", "renamed", "linked", "another command", "empty labels"])
def test_any_other_file_is_kept(tmp_path, origin):
    path, owner = tmp_path / "a.txt", OwnedFiles("eval")
    if origin == "another command":
        OwnedFiles("detect").write_bytes(path, b"theirs")
    elif origin == "renamed":
        owner.write_bytes(tmp_path / "b.txt", b"ours")
        (tmp_path / "b.txt").rename(path)
    elif origin == "linked":
        (tmp_path / "b.txt").write_text("theirs")
        path.symlink_to("b.txt")
    else:
        if origin == "edited":
            owner.write_bytes(path, b"result")
        path.write_text("" if origin == "empty labels" else "theirs")
    before = path.read_bytes()
    for attempt in (lambda: owner.check(path), lambda: owner.write_bytes(path, b"new")):
        with pytest.raises(DiffdetError, match=r"a\.txt would be overwritten"):
            attempt()
    assert path.read_bytes() == before


def test_the_empty_file_of_mktemp_is_filled(tmp_path):
    (tmp_path / "tmp.x1").touch()
    OwnedFiles("eval").write_json(tmp_path / "tmp.x1", 1)
    assert (tmp_path / "tmp.x1").read_text() == "1\n"


def test_drafts_of_a_killed_run_are_removed_and_those_in_use_are_not(tmp_path):
    code = (
        "import os, pathlib, sys; from diffdet.data.files import atomic_output\n"
        "with atomic_output(pathlib.Path(sys.argv[1])) as draft: draft.write_text('half'); os.kill(os.getpid(), 9)"
    )
    with atomic_output(tmp_path / "busy") as draft:
        draft.write_text("whole")
        assert subprocess.run([sys.executable, "-c", code, tmp_path / "killed"]).returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 2
        remove_stale_drafts(tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "busy"]


def test_a_folder_that_exists_is_filled_in_place_as_a_mount_point_must_be(tmp_path):
    out = tmp_path / "volume"
    (out / "lost+found").mkdir(parents=True)
    inode = out.stat().st_ino
    with scratch_near(out) as scratch, atomic_output(out) as draft:
        assert scratch.is_relative_to(out) and draft.is_relative_to(out) and is_empty_folder(out)
        draft.mkdir()
        (draft / "a").write_text("a")
    assert out.stat().st_ino == inode and sorted(path.name for path in out.iterdir()) == ["a", "lost+found"]
    with pytest.raises(DiffdetError, match="not empty"), atomic_output(out) as draft:
        draft.mkdir()
