import onnx
import pytest
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine.bundle import BUILTIN, GRAPHS, Bundle, BundleAtPrecision
from diffdet.errors import installed
from diffdet.export import bundling, graphs
from diffdet.export.operators import unsupported
from diffdet.models.checkpoint import Checkpoint
from support import assert_refused, assert_same, needs, tiny_model, write_dataset


def test_export_then_move_then_detect_at_other_shapes(cli, tmp_path):
    assert cli("export", BUILTIN, "--out", tmp_path / "made", "--size", 512)[0] == 0
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    assert Bundle.open(moved).manifest.resize.long_side == 512
    exported, modules = Detector(moved, backend="onnxruntime"), Detector(backend="torch", precision="fp32")
    for shape, boxes in [((128, 128), 7), ((300, 470), 700)]:
        scene = radar_scene(*shape)[0]
        assert_same(exported(scene, steps=2, boxes=boxes), modules(scene, steps=2, boxes=boxes))
    for name in GRAPHS.values():
        assert b"site-packages" not in (moved / name).read_bytes()


def test_graphs_that_disagree_with_pytorch_are_not_written(tmp_path, monkeypatch):
    model = Checkpoint.read(BUILTIN).model
    model.stages[-1].classify[-1].bias.data += 1
    monkeypatch.setattr(graphs, "export_graphs", lambda *_: BundleAtPrecision(Bundle.open(), "fp32").graphs())
    with pytest.raises(DiffdetError, match=r"disagrees.*scores"):
        bundling.export_model(model, tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_an_occupied_folder_is_left_alone(cli, tmp_path):
    (tmp_path / "mine").write_bytes(Checkpoint(tiny_model()).to_bytes())
    assert_refused(cli("export", tmp_path / "mine", "--out", tmp_path), "already exists")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", GRAPHS.values())
def test_operators_and_opset_suit_tensorrt_10_3(name):
    model = onnx.load(BUILTIN / name)
    assert not unsupported(model) and max(opset.version for opset in model.opset_import) <= 20
    model.graph.node[0].op_type = "NonZero"
    assert unsupported(model) == ["NonZero"]


@pytest.mark.slow
def test_the_papers_full_model_trains_exports_and_compiles(cli, tmp_path):
    needs(installed("tensorrt_rtx"), "TensorRT-RTX")
    options = ["--preset", "paper", "--size", 128, "--iterations", 1, "--batch", 2]
    assert cli("train", write_dataset(tmp_path / "data"), "--out", tmp_path / "run", *options)[0] == 0
    assert cli("export", tmp_path / "run", "--out", tmp_path / "bundle")[0] == 0
    assert cli("build", tmp_path / "bundle", "--precision", "fp16")[0] == 0
