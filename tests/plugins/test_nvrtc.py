"""Compiling the kernels with the real NVRTC."""

import pytest
from diffdet.data.files import user_cache
from diffdet.plugins import nvrtc
from diffdet.plugins.kernels import SOURCES


def test_a_kernel_is_compiled_once_and_then_read_from_the_cache(monkeypatch):
    module = nvrtc.compiled("resize.cu", 87)
    assert module.startswith(b"\x7fELF") and len(list(user_cache().glob("kernels/resize.cu-sm_87-*"))) == 1
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: pytest.fail("compiled again"))
    assert nvrtc.compiled("resize.cu", 87) == module


def test_a_read_only_system_compiles_every_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert nvrtc.compiled("resize.cu", 75).startswith(b"\x7fELF")


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert b".entry diffdet_resize(" in nvrtc.compiled("resize.cu", 990)


def test_only_the_table_of_the_resize_kernel_uses_fp64():
    entries = nvrtc.compiled("resize.cu", 990).split(b".entry ")[1:]
    assert {entry.partition(b"(")[0]: b".f64" in entry for entry in entries} == {
        b"diffdet_resize_table": True,
        b"diffdet_resize": False,
    }


def test_the_list_of_sources_is_whole():
    folder = nvrtc._FOLDER
    assert set(SOURCES) == {path.name for path in folder.glob("*.cu") if "DIFFDET_KERNEL" in path.read_text()}
