"""What `report` recommends on TensorRT-RTX, whose engines are a test double here."""

import json

from stand_in import tensorrt_double
from support import write_dataset


def test_report_measures_int8_on_rtx_but_recommends_fp16(gpu, cli, calibrated_copy, tmp_path, monkeypatch):
    tensorrt_double.install(monkeypatch, rtx=True)
    dataset, out = write_dataset(tmp_path / "data", 1, 128), tmp_path / "report"
    grid = ("--precision", "int8", "--steps", 1, "--boxes", 20, "--seeds", 1, "--seconds", 0)
    code, printed, _ = cli("report", dataset, "--model", calibrated_copy, "--backend", "tensorrt", "--out", out, *grid)
    report = json.loads((out / "report.json").read_text())
    assert code == 0 and "int8 is never recommended" in printed and report["best"]["precision"] == "fp16"
    assert {point["precision"]: point["pareto"] for point in report["points"]} == {"int8": False, "fp16": True}
