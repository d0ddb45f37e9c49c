"""A Sparse R-CNN with random weights, small enough to export in every test process that needs it."""

import torch
from diffdet.export.bundling import export_model
from diffdet.models.spec import SPARSE_RCNN
from support import tiny_model

PROPOSALS = 70  # more than the probe's usual boxes


@torch.no_grad()
def tiny_sparse_rcnn():
    """Its proposals are spread over the image, no layer is silent, and its scores differ widely."""
    model = tiny_model(family=SPARSE_RCNN, boxes=PROPOSALS, nms=1.0)
    model.proposal_boxes[:, :2].uniform_(0, 1)
    model.proposal_boxes[:, 2:].uniform_(0.1, 0.5)
    for stage in model.stages:
        for layer in (stage.attention.out, stage.feedforward.narrow, stage.classify[-1]):
            layer.reset_parameters()
        stage.classify[-1].weight *= 3
    return model


def export_tiny_sparse_rcnn(folder):
    return export_model(tiny_sparse_rcnn(), folder).path
