"""Comparisons with the recordings in ../shared/parity, at the tolerances of its README."""

import numpy as np
from diffdet.calibration.layers import Layers
from diffdet.calibration.observer import Observer
from diffdet.calibration.placement import insert_quantisers
from diffdet.engine.backends.tensorrt.builder import compile_graph
from diffdet.engine.backends.tensorrt.store import Profile
from diffdet.engine.bundle import BundleAtPrecision
from diffdet.engine.graphs.lowering import at_precision, lower_backbone, lower_head
from diffdet.engine.graphs.plan import KERNEL, Pooling
from diffdet.engine.sampling import Job, Sampler
from diffdet.engine.settings import Settings
from diffdet.errors import installed
from diffdet.geometry import le90
from support import from_xyxy, needs


def as_boxes(recorded):
    return recorded if recorded.shape[-1] == 5 else from_xyxy(recorded)


def canvas_of(recording):
    """The recorded resized image as the backbone's two inputs."""
    image, (_, height, width) = recording["resized_rgb"], recording["input_shape"]
    canvas = np.full((1, height, width, 3), 200, np.uint8)
    canvas[0, : image.shape[0], : image.shape[1]] = image
    return canvas, np.float32([image.shape[:2]])


def assert_map(recording, name, chw, tolerance=3e-4):
    channels, cells = recording[f"{name}_step"]
    assert chw.shape == tuple(recording[f"{name}_shape"])
    np.testing.assert_allclose(chw[::channels, ::cells, ::cells], recording[f"{name}_sub"], atol=tolerance, rtol=0)


def box_errors(got, wanted):
    """The largest coordinate difference, and the difference of angles modulo pi, of boxes that broadcast."""
    errors = []
    for turn in (0, 1):  # either side of a box may be called its width
        sides = wanted[..., 2:4][..., :: 1 - 2 * turn]
        pixels = np.maximum(abs(got[..., :2] - wanted[..., :2]).max(-1), abs(got[..., 2:4] - sides).max(-1))
        errors.append((pixels, abs((got[..., 4] - wanted[..., 4] + (1 + turn) * np.pi / 2) % np.pi - np.pi / 2)))
    first = errors[0][1] <= errors[1][1]
    return np.where(first, errors[0][0], errors[1][0]), np.where(first, errors[0][1], errors[1][1])


def matched_share(found, recording, pixels=0.5):
    """One to one: the same label, and box, angle and score within their limits."""
    distance, angle = box_errors(found.boxes[:, None], le90(as_boxes(recording["det_boxes"])))
    close = (distance <= pixels) & (angle <= 5e-3) & (found.labels[:, None] == recording["det_labels"])
    close &= abs(found.scores[:, None] - recording["det_scores"]) <= 5e-3
    matches = 0
    for row in close:
        if row.any():
            close[:, row.argmax()], matches = False, matches + 1
    return matches / max(close.shape)


def noise_in_our_rows(recording):
    """Upstream moves kept boxes to the front and appends the rest; we renew in place."""
    if "noise_0" not in recording:  # Sparse R-CNN reads none, so any will do
        return np.ones((2, *recording["step0_boxes_in"].shape), np.float32)
    draws = [recording["noise_0"]]
    ours = np.arange(len(draws[0]))  # our row for each of upstream's
    for step in range(len(recording.get("timesteps", [0])) - 1):
        ours = np.concatenate([ours[recording[f"step{step}_keep"]], ours[~recording[f"step{step}_keep"]]])
        draws.append(np.empty_like(draws[0]))
        draws[-1][ours] = np.concatenate([recording[f"noise_{2 * step + 1}"], recording[f"noise_{2 * step + 2}"]])
    return np.stack([*draws, np.zeros_like(draws[0])])


def compile_for_4000_boxes(model):
    needs(installed("tensorrt_rtx"), "TensorRT-RTX")
    return compile_graph(model, Profile(1, 4000, 1024))


def compile_in_int8(bundle, image, with_backbone):
    """The bytes of each graph's engines. The backbone and the last stage are in INT8, by one step on one image."""
    graphs = BundleAtPrecision(bundle, "fp32").graphs()
    layers = {name: Layers(name, content) for name, content in graphs.items()}
    observer = Observer(layers)
    boxes = bundle.manifest.boxes if bundle.manifest.learnt_boxes else 20
    Sampler(observer).start(Job([image], Settings(bundle.manifest, 1, boxes)))
    earlier = [block for block in layers["head"].blocks if "stages.5" not in block]  # alike, and slow to quantise
    for name in ["head", "backbone"] if with_backbone else ["head"]:
        graphs[name] = insert_quantisers(layers[name], observer.observed[name].limits("max"), earlier, cpu=False)
    models = at_precision(graphs, "int8", {})
    pieces = [part for part in lower_head(models["head"], KERNEL) if not isinstance(part, Pooling)]
    assert len(pieces) == 7
    yield sum(len(compile_for_4000_boxes(piece)) for piece in pieces)
    if with_backbone:
        yield len(compile_for_4000_boxes(lower_backbone(models["backbone"])))
