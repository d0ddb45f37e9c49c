"""A tiny Sparse R-CNN through the TensorRT runner. No GPU runs here."""

from diffdet import Detector
from diffdet.data.simulation import radar_scene
from support import assert_same
from tiny_sparse_rcnn import PROPOSALS, export_tiny_sparse_rcnn


def test_replayed_frames_equal_onnxruntime(gpu, tmp_path):
    bundle = export_tiny_sparse_rcnn(tmp_path / "bundle")
    detector, reference = Detector(bundle, "tensorrt", "fp32"), Detector(bundle, "onnxruntime")
    for seed in range(2):
        scene = radar_scene(128, 160, seed)[0]
        assert_same(detector(scene, score=0), reference(scene, score=0))
    in_fp16 = Detector(bundle)  # which passes the probe, or is refused
    assert (in_fp16.backend, in_fp16.precision, len(in_fp16(scene, score=0))) == ("tensorrt", "fp16", PROPOSALS)
