"""Recognises a model from upstream's tensor names and shapes, and maps diffdet's tensor names to upstream's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import DiffdetError
from ...geometry.diffusion import signal_levels
from ..backbones import LSKNET, PKINET, RERESNET, SWIN
from ..spec import (
    BASELINE,
    DIFFUSIONDET,
    DIFFUSIONDET_MMDET,
    DIFFUSIONDET_O,
    PUBLISHED,
    SPARSE_RCNN,
    ModelSpec,
    StageSpec,
)

Weights = Mapping[str, Tensor]
Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Substitutions for `re.sub`. Applied in order, they turn one of diffdet's tensor names into upstream's."""


@dataclass(frozen=True)
class _Renumber:
    """A replacement that adds `offset` to the number in the match's first group, and puts it into `template`."""

    template: str
    offset: int

    def __call__(self, match: re.Match[str]) -> str:
        return self.template.format(int(match[1]) + self.offset)


# "HEAD" stands for the name of the family's head, which a last rule fills in.
_STAGE: Rules = [
    (r"attention\.qkv\.", "self_attn.in_proj_"),
    (r"attention\.out", "self_attn.out_proj"),
    (r"interaction\.kernels", "inst_interact.dynamic_layer"),
    (r"interaction\.narrow_norm", "inst_interact.norm1"),
    (r"interaction\.wide_norm", "inst_interact.norm2"),
    (r"interaction\.reduce", "inst_interact.out_layer"),
    (r"interaction\.norm", "inst_interact.norm3"),
    (r"feedforward\.widen", "linear1"),
    (r"feedforward\.narrow", "linear2"),
    (r"norms\.(\d)", _Renumber("norm{}", 1)),
    (r"modulation", "block_time_mlp.1"),
    (r"^time\.expand", "HEAD.time_mlp.1"),
    (r"^time\.mix", "HEAD.time_mlp.3"),
]
# From DiffusionDet's names for a stage to Sparse R-CNN's for the same layers.
_IN_SPARSE_RCNN: Rules = [
    (r"self_attn", "attention.attn"),
    (r"inst_interact\.norm1", "inst_interact.norm_in"),
    (r"inst_interact\.norm2", "inst_interact.norm_out"),
    (r"inst_interact\.norm3", "inst_interact.fc_norm"),
    (r"inst_interact\.out_layer", "inst_interact.fc_layer"),
    (r"inst_interact", "instance_interactive_conv"),
    (r"norm1", "attention_norm"),
    (r"norm2", "instance_interactive_conv_norm"),
    (r"norm3", "ffn_norm"),
    (r"linear1", "ffn.layers.0.0"),
    (r"linear2", "ffn.layers.1"),
    (r"(cls|reg)_module", r"\1_fcs"),
    (r"class_logits", "fc_cls"),
    (r"bboxes_delta", "fc_reg"),
]
_PROPOSAL_BOXES = "rpn_head.init_proposal_bboxes.weight"
_SPARSE_RCNN_STAGES = "roi_head.bbox_head"
_PROPOSALS: Rules = [
    (r"^proposal_boxes", _PROPOSAL_BOXES),
    (r"^proposal_features", "rpn_head.init_proposal_features.weight"),
]
_RESNET_IN_DETECTRON2: Rules = [
    (r"body\.conv1", "body.stem.conv1"),
    (r"body\.bn1", "body.stem.conv1.norm"),
    (r"layer(\d)", _Renumber("res{}", 1)),
    (r"\.bn(\d)", r".conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
]
_BACKBONES: dict[str, Rules] = {
    SWIN: [(r"layers\.(\d)\.downsample", _Renumber("layers.{}.downsample", -1)), (r"norms\.", "norm")],
    LSKNET: [
        (r"groups\.(\d)\.embed_norm", _Renumber("patch_embed{}.norm", 1)),
        (r"groups\.(\d)\.embed", _Renumber("patch_embed{}.proj", 1)),
        (r"groups\.(\d)\.blocks", _Renumber("block{}", 1)),
        (r"groups\.(\d)\.norm", _Renumber("norm{}", 1)),
        (r"\.scale(\d)", r".layer_scale_\1"),
        (r"enter", "attn.proj_1"),
        (r"leave", "attn.proj_2"),
        (r"select", "attn.spatial_gating_unit"),
        (r"near_half", "conv1"),
        (r"far_half", "conv2"),
        (r"near", "conv0"),
        (r"far", "conv_spatial"),
        (r"choose", "conv_squeeze"),
        (r"widen", "conv"),
        (r"mlp\.0", "mlp.fc1"),
        (r"mlp\.1", "mlp.dwconv.dwconv"),
        (r"mlp\.3", "mlp.fc2"),
    ],
    PKINET: [
        (r"stem\.down", "stem.down_conv"),
        (r"stem", "stages.0"),
        (r"groups\.(\d)", _Renumber("stages.{}", 1)),
        (r"\.down\.", ".downsample.down_conv."),
        (r"\.scale(\d)", r".gamma\1"),
        (r"enter", "block.pre_conv"),
        (r"merge", "block.pw_conv"),
        (r"leave", "block.post_conv"),
        (r"kernels\.0", "block.dw_conv.conv"),
        (r"kernels\.(\d)", r"block.dw_conv\1.conv"),
        (r"context\.0", "block.caa_factor.conv1.conv"),
        (r"context\.1", "block.caa_factor.h_conv.conv"),
        (r"context\.2", "block.caa_factor.v_conv.conv"),
        (r"context\.3", "block.caa_factor.conv2.conv"),
        (r"ffn\.norm", "ffn.ffn_layers.1"),
        (r"ffn\.widen", "ffn.ffn_layers.3.conv"),
        (r"ffn\.spread", "ffn.ffn_layers.4.conv"),
        (r"ffn\.narrow", "ffn.ffn_layers.7.conv"),
    ],
    RERESNET: [
        (r"(bn\d|downsample\.1)\.", r"\1.batch_norm_[8]."),
        (r"body\.conv1\.basis", "body.conv1._basisexpansion.block_expansion_('irrep_0', 'regular').sampled_basis"),
        (r"\.basis$", "._basisexpansion.block_expansion_('regular', 'regular').sampled_basis"),
    ],
}
_IGNORED = re.compile(
    # Counters, tensors that only training reads, and tensors that are computed from those that are loaded or checked.
    r"num_batches_tracked$|^criterion\.fed_loss_cls_weights$|\.relative_position_index$|^backbone\.stem\."
    r"|\.(indices_8|filter|expanded_bias|bias_expansion)$"
    r"|^(bbox_head\.)?(betas|\w*alphas_cumprod(_prev)?|posterior_(variance|log_variance_clipped|mean_coef[12]))$"
)
_HEADS = {DIFFUSIONDET: "head", DIFFUSIONDET_MMDET: "bbox_head", DIFFUSIONDET_O: "bbox_head", BASELINE: "rpn_head"}


def _pyramid_rules(spec: ModelSpec) -> Rules:
    if spec.family == DIFFUSIONDET:
        return [
            *_BACKBONES.get(spec.backbone, _RESNET_IN_DETECTRON2),
            (r"^pyramid\.lateral\.(\d)", _Renumber("backbone.fpn_lateral{}", 2)),
            (r"^pyramid\.output\.(\d)", _Renumber("backbone.fpn_output{}", 2)),
            (r"^pyramid\.body", "backbone.bottom_up"),
        ]
    return [
        *_BACKBONES.get(spec.backbone, []),  # mmdetection names a ResNet's layers as timm does
        (r"^pyramid\.lateral\.(\d)", r"neck.lateral_convs.\1.conv"),
        (r"^pyramid\.output\.(\d)", r"neck.fpn_convs.\1.conv"),
        (r"^pyramid\.body", "backbone"),
    ]


def _head_rules(spec: ModelSpec) -> Rules:
    towers: Rules = []
    for tower, upstream_tower, last_layer, layers in (
        ("classify", "cls_module", "class_logits", spec.stage.class_layers),
        ("regress", "reg_module", "bboxes_delta", spec.stage.box_layers),
        ("orient", "angle_module", "angle_cls", spec.stage.class_layers),
    ):
        towers.append((rf"{tower}\.{2 * layers}\.", f"{last_layer}."))
        # Upstream numbers a ReLU module after each linear layer and norm.
        towers += [(rf"{tower}\.{i}\.", f"{upstream_tower}.{i + i // 2}.") for i in range(2 * layers)]
    if spec.family == SPARSE_RCNN:
        return [*_STAGE, *towers, *_IN_SPARSE_RCNN, *_PROPOSALS, (r"^stages", _SPARSE_RCNN_STAGES)]
    if spec.family == BASELINE:
        towers += [(rf"^stages\.{spec.stages - 2 + i}\.", f"roi_head.bbox_head.{i}.") for i in range(2)]
        towers += [(r"^(roi_head.*)class_logits", r"\1fc_cls"), (r"^(roi_head.*)bboxes_delta", r"\1fc_reg")]
    return [*_STAGE, *towers, (r"^stages", "HEAD.head_series"), (r"^HEAD", _HEADS[spec.family])]


def _renamed(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def upstream_name(spec: ModelSpec, key: str) -> str:
    """Return upstream's name for the tensor that diffdet's state dict calls `key`."""
    return _renamed(key, _pyramid_rules(spec) if key.startswith("pyramid.") else _head_rules(spec))


def _count(weights: Weights, pattern: str) -> int:
    """Return how many different values the group in `pattern` takes among the tensors' names."""
    matches = (re.match(pattern, key) for key in weights)
    return len({match[1] for match in matches if match})


def recognise_backbone(weights: Weights) -> str:
    prefixes = {
        "backbone.bottom_up.patch_embed.": SWIN,
        "backbone.patch_embed1.": LSKNET,
        "backbone.stages.0.down_conv.": PKINET,
        "backbone.conv1.weights": RERESNET,
    }
    for prefix, name in prefixes.items():
        if any(key.startswith(prefix) for key in weights):
            return name
    resnets = {6: "resnet50", 23: "resnet101"}  # by the number of blocks at stride 16
    blocks = _count(weights, r"backbone\.(?:layer3|bottom_up\.res4)\.(\d+)\.")
    if blocks in resnets:
        return resnets[blocks]
    first = next((key for key in weights if key.startswith("backbone.")), "none")
    raise DiffdetError(
        f"its backbone (first tensor: {first}) is not a ResNet-50 or 101, Swin-B, LSKNet-T, PKINet-T or ReResNet-50"
    )


def _recognise_family(weights: Weights) -> tuple[str, str]:
    """Return the family, and the prefix under which its stages are numbered."""
    if _PROPOSAL_BOXES in weights:
        if any(key.startswith("roi_head.mask_head.") for key in weights):
            raise DiffdetError("it has a mask head, as QueryInst does, and diffdet runs only Sparse R-CNN's boxes")
        return SPARSE_RCNN, _SPARSE_RCNN_STAGES
    counts = {family: _count(weights, rf"{head}\.head_series\.(\d+)\.") for family, head in _HEADS.items()}
    # DiffusionDet-O differs from mmdetection's DiffusionDet only in having an angle classifier.
    has_angles = any(".angle_cls." in key for key in weights)
    del counts[DIFFUSIONDET_MMDET if has_angles else DIFFUSIONDET_O]
    family = max(counts, key=lambda name: counts[name])
    if not counts[family]:
        parts = ", ".join(sorted({key.split(".")[0] for key in weights})[:8])
        raise DiffdetError(
            "it is not a DiffusionDet, DiffusionDet-O, ReDiffDet baseline or Sparse R-CNN of mmdetection's "
            f"(its parts are {parts})"
        )
    return family, f"{_HEADS[family]}.head_series"


def _shape(weights: Weights, name: str, axes: int) -> torch.Size:
    if name not in weights or weights[name].ndim != axes or not weights[name].numel():
        raise DiffdetError(f"it lacks the tensor {name}")
    return weights[name].shape


def recognise(weights: Weights) -> ModelSpec:
    """Return the published specification of the checkpoint's family, updated with what its shapes reveal.

    The classes are named class-0, class-1 and so on.
    """
    family, stages = _recognise_family(weights)
    published = PUBLISHED[family]

    def in_first_stage(name: str) -> str:
        """Return the full name of what DiffusionDet calls `name`."""
        return f"{stages}.0.{_renamed(name, _IN_SPARSE_RCNN) if family == SPARSE_RCNN else name}"

    classes, width = _shape(weights, in_first_stage("class_logits.weight"), 2)
    (dynamic,) = _shape(weights, in_first_stage("inst_interact.norm1.weight"), 1)
    feedforward, _ = _shape(weights, in_first_stage("linear1.weight"), 2)
    _, pooled_values = _shape(weights, in_first_stage("inst_interact.out_layer.weight"), 2)
    # Each layer of a tower is two modules with weights: a linear layer and a norm.
    class_layers = _count(weights, re.escape(in_first_stage("cls_module")) + r"\.(\d+)\.") // 2
    box_layers = _count(weights, re.escape(in_first_stage("reg_module")) + r"\.(\d+)\.") // 2
    stage_count = _count(weights, re.escape(stages) + r"\.(\d+)\.")
    if family == BASELINE:
        stage_count += 2  # its last two stages are under another prefix
    return replace(
        published,
        classes=tuple(f"class-{i}" for i in range(classes)),
        backbone=recognise_backbone(weights),
        stages=stage_count,
        stage=StageSpec(width, published.stage.heads, dynamic, feedforward, class_layers, box_layers),
        pool=replace(published.pool, bins=round((pooled_values / width) ** 0.5)),
        boxes=_shape(weights, _PROPOSAL_BOXES, 2)[0] if published.learnt_boxes else published.boxes,
    )


def _first_and_count(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _check_schedule(weights: Weights) -> None:
    """Refuse a checkpoint whose stored noise schedule is not the cosine one."""
    for name in weights:
        if name.rpartition(".")[2] == "alphas_cumprod":
            levels, cosine = weights[name].double().numpy(), signal_levels()
            if levels.shape != cosine.shape or not np.allclose(levels, cosine, rtol=1e-3, atol=1e-7):
                raise DiffdetError(f"its {name} is not the cosine schedule of 1000 steps")


def load_into(module: nn.Module, spec: ModelSpec, weights: Weights, prefix: str = "") -> None:
    """Load upstream's `weights` into a model, or into its part called `prefix`. If any is wrong, none is loaded."""
    state = module.state_dict()
    names = {key: upstream_name(spec, prefix + key) for key in state if not key.endswith("num_batches_tracked")}
    missing = [name for name in names.values() if name not in weights]
    if missing:
        raise DiffdetError(f"it lacks the tensor {_first_and_count(missing)}")
    unexpected = sorted(key for key in weights.keys() - set(names.values()) if not _IGNORED.search(key))
    if unexpected:
        raise DiffdetError(f"it has the unexpected tensor {_first_and_count(unexpected)}")
    _check_schedule(weights)
    for key, name in names.items():
        tensor = weights[name]
        if name.endswith(".weights") and tensor.shape == (state[key].numel(),):
            tensor = tensor.view_as(state[key])  # e2cnn keeps its coefficients flat
        if tensor.shape != state[key].shape:
            raise DiffdetError(f"its tensor {name} is {list(tensor.shape)}, where {list(state[key].shape)} is needed")
        if not tensor.isfinite().all():
            raise DiffdetError(f"its tensor {name} is not finite")
        state[key] = tensor
    module.load_state_dict(state)
