"""Checks and applies the detectron2 configuration of the official DiffusionDet."""

from dataclasses import replace

from ...geometry.resize import Resize
from ..backbones import SWIN
from ..spec import ModelSpec
from .settings import Settings

COCO_CLASSES = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"  # noqa: SIM905
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush".split(",")
)

# detectron2's defaults that differ from what DiffusionDet needs. A file that does not override them is refused.
_DEFAULTS = {
    "INPUT.FORMAT": "BGR",
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 14,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    "MODEL.ROI_HEADS.IN_FEATURES": ("res4",),
}
_TRAINING_ONLY = r"(_WEIGHT|ALPHA|GAMMA|DEEP_SUPERVISION|DROPOUT|OTA_K|PRIOR_PROB|USE_FED_LOSS)$"


def _check_backbone(spec: ModelSpec, settings: Settings) -> None:
    settings.expect("MODEL.FPN.", {"FUSE_TYPE": "sum", "NORM": "", "OUT_CHANNELS": spec.stage.width})
    if spec.backbone == SWIN:
        settings.expect("MODEL.", {"BACKBONE.NAME": "build_swintransformer_fpn_backbone", "SWIN.SIZE": {"B", "B-22k"}})
        return
    settings.expect("MODEL.", {"BACKBONE.NAME": "build_resnet_fpn_backbone"})
    resnet = {
        "DEPTH": int(spec.backbone.removeprefix("resnet")),
        "STRIDE_IN_1X1": False,
        "NORM": {"FrozenBN", "BN", "SyncBN"},
        "NUM_GROUPS": 1,
        "RES5_DILATION": 1,
        "DEFORM_ON_PER_STAGE": (False,) * 4,
    }
    settings.expect("MODEL.RESNETS.", resnet)


def apply(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """Return `spec`, which came from the tensors' shapes, updated with the settings of a YAML file."""
    settings.values = {**_DEFAULTS, **settings.values}
    settings.expect("", {"MODEL.META_ARCHITECTURE": "DiffusionDet", "INPUT.FORMAT": "RGB", "TEST.AUG.ENABLED": False})
    if settings.read("MODEL_EMA.ENABLED", False):
        settings.expect("MODEL_EMA.", {"USE_EMA_WEIGHTS_FOR_EVAL_ONLY": False})
    _check_backbone(spec, settings)
    settings.expect("MODEL.ROI_HEADS.", {"IN_FEATURES": ("p2", "p3", "p4", "p5")})
    settings.expect("MODEL.ROI_BOX_HEAD.", {"POOLER_TYPE": "ROIAlignV2", "POOLER_RESOLUTION": spec.pool.bins})
    head, stage = "MODEL.DiffusionDet.", spec.stage
    fixed = {"ACTIVATION": "relu", "NUM_DYNAMIC": 2, "USE_FOCAL": True, "USE_NMS": True}
    shapes = {"NUM_CLASSES": len(spec.classes), "NUM_HEADS": spec.stages, "HIDDEN_DIM": stage.width}
    shapes |= {"DIM_DYNAMIC": stage.dynamic, "DIM_FEEDFORWARD": stage.feedforward}
    settings.expect(head, {**fixed, **shapes, "NUM_CLS": stage.class_layers, "NUM_REG": stage.box_layers})

    short_side = settings.number("INPUT.MIN_SIZE_TEST", 800, 32, 4096)
    spec = replace(
        spec,
        stage=replace(stage, heads=settings.divisor(head + "NHEADS", 8, stage.width)),
        pool=replace(spec.pool, samples=settings.number("MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO", 2, 0, 8)),
        signal_scale=settings.number(head + "SNR_SCALE", 2.0, 0.01, 100),
        steps=settings.number(head + "SAMPLE_STEP", 1, 1, 100),
        boxes=settings.number(head + "NUM_PROPOSALS", 300, 1, 10_000),
        resize=Resize(settings.number("INPUT.MAX_SIZE_TEST", 1333, 32, 4096), short_side, antialias=True),
        pixel_mean=settings.numbers("MODEL.PIXEL_MEAN", (103.53, 116.28, 123.675), 0, 255),
        pixel_std=settings.numbers("MODEL.PIXEL_STD", (1.0, 1.0, 1.0), 0.001, 255),
    )
    settings.refuse_unchecked(head, _TRAINING_ONLY)
    return spec


def class_names(count: int, settings: Settings | None) -> tuple[str, ...] | None:
    """Return COCO's class names if the model seems to be trained on COCO, and otherwise None.

    detectron2's files hold no class names. Without `settings`, 80 classes are assumed to be COCO's.
    """
    if settings:
        datasets: tuple[object, ...] = settings.read("DATASETS.TRAIN", ())
        if not datasets or not all(str(name).startswith("coco_") for name in datasets):
            return None
    return COCO_CLASSES if count == len(COCO_CLASSES) else None
