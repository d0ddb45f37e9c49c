"""Reading upstream's files: variations that must load, and those that must be refused by name."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffdet import DiffdetError
from diffdet.data.labels.names import read_class_names
from diffdet.geometry.resize import Resize
from diffdet.models.checkpoint import read_model
from diffdet.models.families import build_model
from diffdet.models.spec import (
    BASELINE,
    DIFFUSIONDET,
    DIFFUSIONDET_MMDET,
    DIFFUSIONDET_O,
    PUBLISHED,
    SPARSE_RCNN,
    StageSpec,
)
from diffdet.models.upstream import container, detectron2, mmengine, tensors
from diffdet.models.upstream.settings import from_python, from_yaml
from support import assert_refused

pytestmark = pytest.mark.xdist_group("upstream")


def narrow_weights(family, **changes):
    """A narrow model, and its tensors under upstream's names."""
    spec = replace(PUBLISHED[family], classes=("a", "b", "c"), stage=StageSpec(16, 8, 4, 8), stages=3)
    spec = replace(spec, **changes)
    state = build_model(spec).state_dict()
    return {tensors.upstream_name(spec, key): tensor for key, tensor in state.items()}


@pytest.fixture(scope="module")
def weights():
    return narrow_weights(DIFFUSIONDET_MMDET)


@pytest.fixture
def read(tmp_path):
    def run(content, zipped=True):
        torch.save(content, tmp_path / "their.pth", _use_new_zipfile_serialization=zipped)
        return read_model(tmp_path / "their.pth")

    return run


def test_stripped_files_and_module_prefixes(read, weights, capsys):
    prefixed = {f"module.{key}": tensor for key, tensor in weights.items() if "num_batches" not in key}
    for content in (weights, {"state_dict": prefixed, "meta": {}}):
        spec = read(content).spec
        assert (spec.family, spec.stages, spec.classes) == (DIFFUSIONDET_MMDET, 3, ("class-0", "class-1", "class-2"))


def test_resnet_101_for_lvis_says_that_it_uses_the_published_settings(cli, tmp_path):
    extra = {"criterion.fed_loss_cls_weights": torch.ones(3)}
    torch.save({"model": narrow_weights(DIFFUSIONDET, backbone="resnet101") | extra}, tmp_path / "their.pth")
    (tmp_path / "names.txt").write_text("only-one\n")
    code, _, err = cli("export", tmp_path / "their.pth", "--out", tmp_path / "out", "--classes", tmp_path / "names.txt")
    assert "diffusiondet on resnet101, 3 classes, 500 boxes, size 1333 x 800" in err and "published" in err
    assert code == 2 and "1 class name," in err and not (tmp_path / "out").exists()


def test_a_sparse_rcnn_without_settings_is_read_from_its_shapes(read, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "diffdet.models.upstream.reader.log.warning", lambda text, *given: warnings.append(text % given)
    )
    upstream = narrow_weights(SPARSE_RCNN, backbone="resnet101", boxes=300, classes=("a",) * 80)
    spec = read({"meta": {"mmdet_version": "2.7.0"}, "state_dict": upstream}, zipped=False).spec
    assert (spec.family, spec.backbone, spec.boxes, spec.stages) == (SPARSE_RCNN, "resnet101", 300, 3)
    assert (spec.resize, spec.classes[0]) == (Resize(1333, 800), "person")
    assert "1333 x 800" in warnings[0] and "best 300 detections" in warnings[0] and "COCO's are assumed" in warnings[1]
    with pytest.raises(DiffdetError, match="QueryInst"):
        tensors.recognise({**upstream, "roi_head.mask_head.0.conv_logits.weight": torch.ones(1)})


@pytest.mark.parametrize(
    ("key", "tensor", "words"),
    [
        ("neck.fpn_convs.2.conv.bias", None, "lacks the tensor"),
        ("backbone.layer2.0.conv2.conv_offset.weight", torch.ones(1), "unexpected tensor"),
        ("bbox_head.head_series.1.linear2.bias", torch.ones(3), r"\[3\], where \[16\]"),
        ("bbox_head.head_series.1.linear2.bias", torch.full((16,), torch.nan), "not finite"),
        ("bbox_head.alphas_cumprod", torch.linspace(1, 0, 1000), "cosine schedule"),
    ],
)
def test_tensors_are_refused_by_name(read, weights, key, tensor, words):
    with pytest.raises(DiffdetError, match=words) as refusal:
        read({"state_dict": {k: t for k, t in {**weights, key: tensor}.items() if t is not None}})
    assert key in str(refusal.value)


def test_other_architectures_are_refused(read, weights):
    with pytest.raises(DiffdetError, match=r"not a DiffusionDet.*roi_heads"):
        read({"model": {"roi_heads.box.weight": torch.ones(1)}})
    with pytest.raises(DiffdetError, match="not a ResNet-50"):
        read({key: tensor for key, tensor in weights.items() if ".layer3.5." not in key})
    with pytest.raises(DiffdetError, match="no weights"):
        read([1, 2])


def test_the_older_container_that_mmdetection_publishes(read, weights):
    meta = {"dataset_meta": {"classes": ("a", "b", "c"), "palette": np.zeros((3, 3))}, "seen": {1}}
    model = read({"meta": meta, "state_dict": weights}, zipped=False)
    assert model.spec.classes == ("a", "b", "c")
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, weights[tensors.upstream_name(model.spec, key)]), key


def test_the_older_container_allocates_no_more_than_its_size(tmp_path):
    path = tmp_path / "their.pth"
    torch.save({"a": torch.ones(100_000)}, path, _use_new_zipfile_serialization=False)
    os.truncate(path, 1000)
    with pytest.raises(DiffdetError, match="larger than the file"):
        container.load(path)


@pytest.mark.parametrize(("zipped", "length"), [(True, 10_000), (False, 20), (False, 10_000), (False, -4)])
def test_a_truncated_file(cli, weights, tmp_path, zipped, length):
    path = tmp_path / "their.pth"
    torch.save(weights, path, _use_new_zipfile_serialization=zipped)
    os.truncate(path, length % path.stat().st_size)
    assert_refused(cli("export", path, "--out", tmp_path / "out"), path, "damaged")


def test_nothing_in_a_checkpoint_or_its_configuration_runs(read, weights, tmp_path):
    mark = tmp_path / "mark"

    class Writes:
        def __reduce__(self):
            return open, (str(mark), "w")

    for zipped in (True, False):
        assert read({"state_dict": weights, "extra": Writes()}, zipped).spec.family == DIFFUSIONDET_MMDET
    with pytest.raises(DiffdetError, match=r"model\.type is .*the expression open"):
        text = f"open({str(mark)!r}, 'w')\nmodel = dict(type=open({str(mark)!r}, 'w'), "
        read(
            {
                "state_dict": weights,
                "meta": {"cfg": text + "data_preprocessor=dict(bgr_to_rgb=True, pad_size_divisor=32))"},
            }
        )
    (tmp_path / "a.yaml").write_text(f"A: !!python/object/apply:open [{mark}, w]")
    with pytest.raises(DiffdetError, match="cannot parse"):
        from_yaml(tmp_path / "a.yaml")
    assert not mark.exists()


def apply_edited(shared, family, old, new):
    case, classes = {
        BASELINE: ("rediffdet_baseline_r50", 15),
        DIFFUSIONDET_O: ("diffusiondet_o_r50", 15),
        SPARSE_RCNN: ("sparse_rcnn_mmdet_r50", 80),
    }[family]
    text = (shared / "parity" / case / "config.txt").read_text()
    assert old in text
    settings = from_python(text.replace(old, new), "the test")
    return mmengine.apply(replace(PUBLISHED[family], classes=("a",) * classes), settings)


@pytest.mark.parametrize(
    ("family", "old", "new", "name"),
    [
        (BASELINE, "'le90'", "'le135'", "angle_version"),
        (BASELINE, "style='pytorch'", "style='caffe'", "backbone.style"),
        (BASELINE, "clockwise=True", "clockwise=False", "clockwise"),
        (BASELINE, "sampling_ratio=0", "sampling_ratio=2", "sampling_ratio"),
        (BASELINE, "max_per_img=900", "max_per_img=100", "max_per_img"),
        (BASELINE, "num_outs=5", "num_outs=5, add_extra_convs='on_input'", "add_extra_convs"),
        (BASELINE, "keep_ratio=True", "keep_ratio=False", "keep_ratio"),
        (DIFFUSIONDET_O, "bgr_to_rgb=True", "bgr_to_rgb=False", "bgr_to_rgb"),
        (DIFFUSIONDET_O, "ddim_sampling_eta=1.0", "ddim_sampling_eta=0.0", "ddim_sampling_eta"),
        (DIFFUSIONDET_O, "type='ReLU'", "type='GELU'", "act_cfg"),
        (DIFFUSIONDET_O, "mmdet.PackDetInputs", "mmdet.CenterCrop", "CenterCrop"),
        (SPARSE_RCNN, "clip_border=False,", "", "clip_border"),  # upstream's default is to clip
        (SPARSE_RCNN, "clip_border=False", "clip_border=False, add_ctr_clamp=True", "add_ctr_clamp"),
        (SPARSE_RCNN, "0.5,", "0.1,", "target_stds"),
        (SPARSE_RCNN, "use_sigmoid=True", "use_sigmoid=False", "use_sigmoid"),
        (SPARSE_RCNN, "max_per_img=100", "max_per_img=300", "max_per_img"),
        (SPARSE_RCNN, "num_proposals=100", "num_proposals=300", "num_proposals"),
    ],
)
def test_unsupported_settings(shared, family, old, new, name):
    with pytest.raises(DiffdetError, match=f"{name}.*does not support"):
        apply_edited(shared, family, old, new)


def test_supported_settings(shared):
    assert apply_edited(shared, DIFFUSIONDET_O, "snr_scale=2.0", "snr_scale=3").signal_scale == 3
    assert apply_edited(shared, DIFFUSIONDET_O, "sampling_timesteps=1", "sampling_timesteps=4").steps == 4
    assert apply_edited(shared, BASELINE, "iou_threshold=0.6", "iou_threshold=0.1").nms == 0.1
    assert apply_edited(shared, SPARSE_RCNN, "num_heads=8", "num_heads=4").stage.heads == 4
    unread = "max_per_img=100, score_thr=0.05, nms=dict(type='nms', iou_threshold=0.5)"
    assert apply_edited(shared, SPARSE_RCNN, "max_per_img=100", unread).nms == 1
    pad = "type='mmdet.Resize'), dict(type='mmdet.Pad', size=(512, 512), pad_val=dict(img=(0, 0, 0)))"
    rule = apply_edited(shared, BASELINE, "type='mmdet.Resize')", pad).resize
    assert rule == Resize(512, 512, square=True)
    assert (rule.scaled((50, 100)), rule.extent((50, 100))) == ((256, 512), (512, 512))


@pytest.mark.parametrize("step", ["ConvertMask2BoxType", "mmrotate.ConvertMask2BoxType", "mmdet.FilterAnnotations"])
def test_steps_that_change_only_labels(shared, step):
    last = "type='mmdet.Resize')"
    edited = apply_edited(shared, BASELINE, last, f"{last}, dict(type='{step}', box_type='rbox')")
    assert edited == apply_edited(shared, BASELINE, last, last)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MADE: 2024-13-45", "month"),
        ("MADE: !!timestamp soon", "cannot parse"),
        ("A: &a [*a]", "within itself"),
        ("A0: &a0 {X: 1}\n" + "".join(f"A{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(50)), "aliases"),
    ],
    ids=["date", "tag", "circle", "aliases"],
)
def test_bad_yaml_is_refused_in_one_line(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(DiffdetError, match=cause) as refusal:
        from_yaml(tmp_path / "a.yaml")
    assert "\n" not in str(refusal.value) and "a.yaml" in str(refusal.value)


BASE = """
MODEL:
  META_ARCHITECTURE: DiffusionDet
  PIXEL_MEAN: [120, 110, 100]
  ROI_HEADS: {IN_FEATURES: [p2, p3, p4, p5]}
  ROI_BOX_HEAD: {POOLER_RESOLUTION: 7, POOLER_SAMPLING_RATIO: 2}
  DiffusionDet: {NUM_PROPOSALS: 100, SAMPLE_STEP: 2}
INPUT: {FORMAT: RGB}
DATASETS:
  TRAIN: ("coco_2017_train",)
"""


def test_yaml_with_a_base(tmp_path):
    spec = replace(PUBLISHED[DIFFUSIONDET], classes=("a",) * 80)
    (tmp_path / "base.yaml").write_text("\ufeff" + BASE, newline="\r\n")
    (tmp_path / "sub").mkdir()
    text = "_BASE_: ../base.yaml\nMODEL:\n  RESNETS: {STRIDE_IN_1X1: False}\n  DiffusionDet: {NUM_PROPOSALS: 700}\n"
    (tmp_path / "sub/a.yaml").write_text(text)
    settings = from_yaml(tmp_path / "sub/a.yaml")
    applied = detectron2.apply(spec, settings)
    assert (applied.boxes, applied.steps, applied.pixel_mean) == (700, 2, (120, 110, 100))
    assert detectron2.class_names(80, settings)[-1] == "toothbrush"
    with pytest.raises(DiffdetError, match="STRIDE_IN_1X1 is True"):  # detectron2's default
        detectron2.apply(spec, from_yaml(tmp_path / "base.yaml"))
    (tmp_path / "base.yaml").write_text("_BASE_: sub/a.yaml")
    with pytest.raises(DiffdetError, match="circle"):
        from_yaml(tmp_path / "sub/a.yaml")


def test_class_names(tmp_path):
    (tmp_path / "a.txt").write_text("\ufeffhot dog\r\n\r\n tie \r\n")
    (tmp_path / "a.JSON").write_text(
        json.dumps({"categories": [{"id": 9, "name": "tie"}, {"id": 2, "name": "hot dog"}]})
    )
    assert read_class_names(tmp_path / "a.txt") == read_class_names(tmp_path / "a.JSON") == ("hot dog", "tie")
