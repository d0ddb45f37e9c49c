"""Checks and applies mmengine configurations.

These are used by the ReDiffDet baseline, DiffusionDet-O, and mmdetection's DiffusionDet and Sparse R-CNN.
"""

import re
from dataclasses import replace

from ...geometry.resize import Resize
from ..backbones import LSKNET, PKINET, RERESNET
from ..spec import BASELINE, DIFFUSIONDET_O, SPARSE_RCNN, ModelSpec
from .settings import Settings

# Settings that only training reads, or that cannot change a model's outputs once its tensors fit.
_HARMLESS = (
    r"\.(_scope_|init_cfg|train_cfg|criterion|loss_\w+|stage_loss_weights|deep_supervision|prior_prob|dropout|inplace"
    r"|frozen_stages|norm_eval|requires_grad|with_cp|zero_init_residual|pretrained|drop_rate|drop_path_rate|use_box_type"
    r"|boxtype2tensor|non_blocking|batch_augments|pad_mask|in_channels|radius|window)(\.|$)"
)
# Steps of mmdetection, mmrotate and their kin that load, filter or convert labels, and leave the pixels alone.
_LABEL_STEPS = re.compile(
    r"Load\w*Annotations|FilterAnnotations|Convert\w*BoxType|ConvertWeakSupervision|RBox2Point\w*"
    r"|RegularizeRotatedBox|Polygon2Mask|SegRescale|GTBoxSubOne_GLIP|PackDetInputs"
)
_BACKBONES: dict[str, dict[str, object]] = {
    "resnet50": {"type": "ResNet", "depth": 50},
    "resnet101": {"type": "ResNet", "depth": 101},
    RERESNET: {"type": "ReResNet", "depth": 50},
    LSKNET: {"type": "LSKNet", "depths": (3, 3, 5, 2), "embed_dims": (32, 64, 160, 256)},
    PKINET: {"type": "PKINet", "arch": "T", "act_cfg.type": "SiLU", "out_indices": (1, 2, 3, 4)},
}


def _test_pipeline(settings: Settings) -> list[str]:
    """Return the path of each step's `type`, in the first pipeline for testing that the configuration has."""
    for prefix in (r"test_dataloader(\.dataset)+\.pipeline", r"val_dataloader(\.dataset)+\.pipeline", "test_pipeline"):
        paths = [path for path in settings.values if re.fullmatch(prefix + r"\.\d+\.type", path)]
        if paths:
            return paths
    return []


def _read_resize(settings: Settings) -> Resize:
    """Return the test pipeline's resize rule, and refuse any other step that changes the pixels."""
    steps: dict[str, str] = {}  # the prefix of the settings of "Resize" and of "Pad"
    for path in _test_pipeline(settings):
        kind = settings.read(path, "")
        if kind == "LoadImageFromFile":
            settings.expect(path.removesuffix("type"), {"color_type": "color", "to_float32": False})
        elif not _LABEL_STEPS.fullmatch(kind):
            if kind != ("Pad" if steps else "Resize") or kind in steps:
                raise settings.error_for(path, "one Resize, and at most a Pad after it")
            steps[kind] = path.removesuffix("type")
    resize = steps.get("Resize", "test_pipeline.Resize.")
    if not settings.read(resize + "keep_ratio", False) or resize + "scale" not in settings.values:
        raise settings.error_for(resize + "keep_ratio", "a Resize with keep_ratio=True and a scale")
    short_side, long_side = sorted(map(int, settings.numbers(resize + "scale", (0, 0), 32, 4096)))
    settings.expect(resize, {"backend": {"cv2", "pillow"}, "interpolation": "bilinear"})
    pad = steps.get("Pad")
    if pad:
        settings.values.setdefault(pad + "size", None)
        settings.expect(pad, {"size": (long_side, long_side), "pad_val.img": {0, (0, 0, 0)}, "pad_val": 0})
    for prefix in steps.values():
        settings.refuse_unchecked(prefix, r"\.(_scope_|clip_object_border)$")
    antialias = settings.read(resize + "backend", "") == "pillow"
    return Resize(long_side, short_side, antialias=antialias, square=bool(pad))


def _check_pyramid(spec: ModelSpec, settings: Settings) -> None:
    """Refuse settings of the backbone and the neck that differ from what diffdet builds."""
    common = {"num_stages": 4, "out_indices": (0, 1, 2, 3), "style": "pytorch", "norm_cfg.eps": 1e-5}
    settings.expect(
        "model.backbone.", {**common, "norm_cfg.type": {"BN", "SyncBN"}, **_BACKBONES.get(spec.backbone, {})}
    )
    if spec.backbone == PKINET and "model.backbone.norm_cfg.type" not in settings.values:
        raise settings.error_for("model.backbone.norm_cfg", "one, since PKINet's own default has another epsilon")
    neck = {"type": "ReFPN" if spec.backbone == RERESNET else "FPN", "out_channels": spec.stage.width}
    settings.expect("model.neck.", {**neck, "start_level": 0, "num_outs": {len(spec.pool.strides), 5}})


def _check_stage(spec: ModelSpec, settings: Settings, prefix: str, kind: str) -> None:
    stage = spec.stage
    sizes = {"dim_feedforward": stage.feedforward, "num_heads": stage.heads, "dynamic_conv.dynamic_dim": stage.dynamic}
    towers = {"num_cls_convs": stage.class_layers, "num_reg_convs": stage.box_layers}
    settings.expect(prefix, {"type": kind, "act_cfg.type": "ReLU", "dynamic_conv.dynamic_num": 2, **sizes, **towers})


def _check_pooling(
    spec: ModelSpec, settings: Settings, prefix: str, levels: int, samples: int, rotated: bool = False
) -> None:
    """Refuse settings of the RoI extractor at `prefix` that differ from diffdet's pooling."""
    pool = spec.pool
    kind = "RotatedSingleRoIExtractor" if rotated else "SingleRoIExtractor"
    extractor = {
        "featmap_strides": pool.strides[:levels],
        "out_channels": spec.stage.width,
        "finest_scale": pool.finest,
    }
    settings.expect(prefix, {"type": kind, **extractor})
    prefix += "roi_layer."
    if prefix + "sample_num" not in settings.values:
        settings.values.setdefault(prefix + "sampling_ratio", 0)  # upstream's defaults
    if rotated:
        settings.values.setdefault(prefix + "clockwise", False)
    layer = {"type": "RoIAlignRotated" if rotated else "RoIAlign", "aligned": True, "clockwise": True}
    settings.expect(
        prefix,
        {**layer, "output_size": pool.bins, "out_size": pool.bins, "sampling_ratio": samples, "sample_num": samples},
    )


def _apply_upright_head(
    spec: ModelSpec, settings: Settings, head: str, kinds: tuple[str, str], stages: int
) -> ModelSpec:
    """Check the stages that refine upright boxes, and return `spec` with their numbers of boxes and heads.

    `kinds` holds upstream's class names for the whole head and for one stage.
    """
    spec = replace(
        spec,
        boxes=settings.number(head + "num_proposals", spec.boxes, 1, 10_000),
        stage=replace(spec.stage, heads=settings.divisor(head + "single_head.num_heads", 8, spec.stage.width)),
    )
    shapes = {"feat_channels": spec.stage.width, "num_classes": len(spec.classes), "num_heads": stages}
    settings.expect(head, {"type": kinds[0], **shapes})
    _check_stage(spec, settings, head + "single_head.", kinds[1])
    _check_pooling(spec, settings, head + "roi_extractor.", len(spec.pool.strides), spec.pool.samples)
    return spec


def _apply_nms(spec: ModelSpec, settings: Settings, prefix: str, kind: str) -> ModelSpec:
    settings.expect(prefix, {"use_nms": True, "nms.type": kind, "min_bbox_size": 0, "max_per_img": spec.boxes})
    return replace(spec, nms=settings.number(prefix + "nms.iou_threshold", spec.nms, 0, 1))


def _apply_baseline(spec: ModelSpec, settings: Settings) -> ModelSpec:
    settings.expect("model.", {"type": "GSDet", "test_cfg.rpn": None})
    spec = _apply_upright_head(
        spec, settings, "model.rpn_head.", ("Hbox2HboxLayer", "SingleHbox2HboxHead"), spec.stages - 2
    )
    head = "model.roi_head."
    settings.expect(head, {"type": "Decoder", "angle_version": "le90", "num_proposals": spec.boxes, "num_stages": 2})
    midpoints: dict[str, object] = {
        "type": "MidpointOffsetCoderv2",
        "target_means": (0,) * 6,
        "target_stds": (0.1,) * 6,
    }
    oriented: dict[str, object] = {"type": "DeltaXYWHTRBBoxCoder", "target_means": (0,) * 5, "target_stds": (1,) * 5}
    oriented |= {"edge_swap": True, "proj_xy": True, "norm_factor": None}
    for index, (kind, coder) in enumerate([("Hbox2RboxLayer", midpoints), ("Rbox2RboxLayer", oriented)]):
        stage = f"{head}bbox_head.{index}."
        _check_stage(spec, settings, stage, kind)
        shapes = {
            "feat_channels": spec.stage.width,
            "num_classes": len(spec.classes),
            "pooler_resolution": spec.pool.bins,
        }
        settings.expect(
            stage,
            {"angle_version": "le90", "cls_predictor_cfg.type": "Linear", "reg_predictor_cfg.type": "Linear", **shapes},
        )
        # Of the coder's settings, only the means may be left out. Any other that is missing counts as None.
        settings.values.setdefault(stage + "bbox_coder.target_means", coder["target_means"])
        for name in coder:
            settings.values.setdefault(f"{stage}bbox_coder.{name}", None)
        settings.expect(stage + "bbox_coder.", {"angle_version": "le90", **coder})
        rotated = kind == "Rbox2RboxLayer"
        samples = spec.pool.samples if rotated else 0  # the stage that orients the boxes samples adaptively
        _check_pooling(spec, settings, f"{head}bbox_roi_extractor.{index}.", 4, samples, rotated)
    return _apply_nms(spec, settings, "model.test_cfg.rcnn.", "nms_rotated")


def _apply_diffusiondet(spec: ModelSpec, settings: Settings) -> ModelSpec:
    oriented, head = spec.family == DIFFUSIONDET_O, "model.bbox_head."
    settings.expect("model.", {"type": "DiffusionDet"})
    settings.expect(
        head,
        {"ddim_sampling_eta": 1, "timesteps": 1000, "box_renewal": True, "use_ensemble": True, "self_condition": False},
    )
    settings.expect(head, {"criterion.loss_cls.use_sigmoid": True, "use_focal_loss": True})
    if oriented:
        settings.expect(head + "angle_coder.", {"type": "CSLCoder", "angle_version": "le90", "omega": 1})
        kinds = "AngleBranchDyDiffDetHead", "AngleBranchSingleDiffDetHead"
    else:
        kinds = "DynamicDiffusionDetHead", "SingleDiffusionDetHead"
    spec = replace(
        _apply_upright_head(spec, settings, head, kinds, spec.stages),
        signal_scale=settings.number(head + "snr_scale", 2.0, 0.01, 100),
        steps=settings.number(head + "sampling_timesteps", 1, 1, 100),
        renewal=settings.number("model.test_cfg.score_thr", 0.5, 0, 1),  # upstream uses it only for box renewal
    )
    return _apply_nms(spec, settings, "model.test_cfg.", "nms_rotated" if oriented else "nms")


def _check_sparse_stage(spec: ModelSpec, settings: Settings, prefix: str) -> None:
    stage = spec.stage
    upstream_defaults = {"num_heads": 8, "bbox_coder.clip_border": True, "bbox_coder.target_stds": (1, 1, 1, 1)}
    for name, default in upstream_defaults.items():
        settings.values.setdefault(prefix + name, default)
    layers = {
        "type": "DIIHead",
        "num_classes": len(spec.classes),
        "num_heads": stage.heads,
        "num_cls_fcs": stage.class_layers,
        "num_reg_fcs": stage.box_layers,
        "num_ffn_fcs": 2,
        "feedforward_channels": stage.feedforward,
        "ffn_act_cfg.type": "ReLU",
        "loss_cls.use_sigmoid": True,
    }
    interaction = {
        "type": "DynamicConv",
        "feat_channels": stage.dynamic,
        "out_channels": stage.width,
        "input_feat_shape": spec.pool.bins,
        "act_cfg.type": "ReLU",
        "norm_cfg.type": "LN",
    }
    coder = {
        "type": "DeltaXYWHBBoxCoder",
        "clip_border": False,
        "add_ctr_clamp": False,
        "target_means": (0, 0, 0, 0),
        "target_stds": (0.5, 0.5, 1, 1),
    }
    settings.expect(prefix, layers)
    settings.expect(prefix + "dynamic_conv_cfg.", interaction)
    settings.expect(prefix + "bbox_coder.", coder)


def _apply_sparse_rcnn(spec: ModelSpec, settings: Settings) -> ModelSpec:
    head, width = "model.roi_head.", spec.stage.width
    heads = settings.divisor(head + "bbox_head.0.num_heads", 8, width)
    spec = replace(spec, stage=replace(spec.stage, heads=heads))
    settings.expect("model.", {"type": "SparseRCNN", "test_cfg.rpn": None, "test_cfg.rcnn.max_per_img": spec.boxes})
    settings.ignore("model.test_cfg.rcnn.nms", "model.test_cfg.rcnn.score_thr")  # upstream reads neither
    if settings.values.get("model.neck.num_outs") == len(spec.pool.strides):
        settings.ignore("model.neck.add_extra_convs")  # there is no extra level for it to make
    proposals = {"type": "EmbeddingRPNHead", "num_proposals": spec.boxes, "proposal_feature_channel": width}
    settings.expect("model.rpn_head.", proposals)
    settings.expect(head, {"type": "SparseRoIHead", "num_stages": spec.stages, "proposal_feature_channel": width})
    _check_pooling(spec, settings, head + "bbox_roi_extractor.", len(spec.pool.strides), spec.pool.samples)
    for index in range(spec.stages):
        _check_sparse_stage(spec, settings, f"{head}bbox_head.{index}.")
    return spec


def apply(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """Return `spec`, which came from the tensors' shapes, updated with the settings of a resolved configuration."""
    _check_pyramid(spec, settings)
    pixels = "model.data_preprocessor."
    settings.values.setdefault(pixels + "bgr_to_rgb", False)  # upstream's defaults
    settings.values.setdefault(pixels + "pad_size_divisor", 1)
    settings.expect(pixels, {"type": "DetDataPreprocessor", "bgr_to_rgb": True, "pad_size_divisor": 32, "pad_value": 0})
    apply_head = {BASELINE: _apply_baseline, SPARSE_RCNN: _apply_sparse_rcnn}.get(spec.family, _apply_diffusiondet)
    spec = replace(
        apply_head(spec, settings),
        resize=_read_resize(settings),
        pixel_mean=settings.numbers(pixels + "mean", (0.0, 0.0, 0.0), 0, 255),
        pixel_std=settings.numbers(pixels + "std", (1.0, 1.0, 1.0), 0.001, 255),
    )
    settings.refuse_unchecked("model.", _HARMLESS)
    return spec
