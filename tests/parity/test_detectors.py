"""The five upstream families against their recordings, in PyTorch and from the ONNX graphs."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffdet import Detector, DiffdetError
from diffdet.data.images import read_image, resize
from diffdet.engine.backends.onnxruntime import OnnxRuntimeBackend, Session
from diffdet.engine.backends.selection import open_backend
from diffdet.engine.bundle import Bundle, BundleAtPrecision
from diffdet.engine.graphs.cutting import cut_at_poolings
from diffdet.engine.graphs.editing import load, serialise
from diffdet.engine.graphs.plan import Pooling
from diffdet.engine.postprocess import suppress, to_detections
from diffdet.engine.sampling import Job, denoise
from diffdet.engine.settings import Settings
from diffdet.export.bundling import export_checkpoint
from diffdet.export.package.graph import Package, assemble
from diffdet.geometry.diffusion import ddim_coefficients
from diffdet.models import coders, kernels
from diffdet.models.checkpoint import Checkpoint
from diffdet.models.pooling import box_levels
from packaged import as_detections, run_package
from recordings import as_boxes, assert_map, box_errors, canvas_of, compile_in_int8, matched_share, noise_in_our_rows

FAMILIES = {
    "rediffdet_baseline_r50": "rediffdet-baseline",
    "diffusiondet_o_r50": "diffusiondet-o",
    "diffusiondet_r50": "diffusiondet",
    "diffusiondet_mmdet_r50": "diffusiondet-mmdet",
    "sparse_rcnn_mmdet_r50": "sparse-rcnn",
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=[pytest.param(c, marks=pytest.mark.xdist_group(c)) for c in FAMILIES])
def case(request, shared, make_checkpoint, tmp_path_factory):
    """One export serves every recording of a case. Those at 1024 differ only in the manifest's resize rule."""
    folder, out = shared / "parity" / request.param, tmp_path_factory.mktemp("bundles")
    bundle = export_checkpoint(
        make_checkpoint(request.param), out / "default-size", config=next(folder.glob("*.yaml"), None)
    )
    shutil.copytree(bundle.path, out / "1024", copy_function=os.link)
    manifest = json.loads((out / "1024/manifest.json").read_text())
    manifest["resize"] |= {"long_side": 1024, "short_side": 1024}
    (out / "1024/manifest.json").unlink()
    (out / "1024/manifest.json").write_text(json.dumps(manifest))
    runs = [
        (Bundle.open(out / ("1024" if "1024" in p.name else "default-size")), dict(np.load(p)))
        for p in sorted(folder.glob("expected*"))
    ]
    model, image = Checkpoint.read(bundle.path).model, read_image(folder / "image.png")
    yield SimpleNamespace(name=request.param, bundle=bundle, model=model, image=image, runs=runs)
    shutil.rmtree(out)


def steps_of(recording):
    return len(recording.get("timesteps", [0]))


def pooled_by_upstream(case, steps):
    """Official DiffusionDet leaves its last step out of the ensemble. The product keeps it."""
    return steps - (case.name == "diffusiondet_r50" and steps > 1)


def tensor(array):
    return torch.tensor(array, dtype=torch.float32)[None]


def test_recognition(case):
    manifest, recording = case.bundle.manifest, case.runs[0][1]
    assert (manifest.family, manifest.steps) == (FAMILIES[case.name], 1)
    assert (manifest.boxes, len(manifest.classes)) == recording["step0_logits"].shape
    assert manifest.classes[0] == ("plane" if len(manifest.classes) == 15 else "person")
    for bundle, recording in case.runs:
        np.testing.assert_array_equal(resize(case.image, bundle.manifest.resize), recording["resized_rgb"])


def test_each_stage_fed_the_recorded_boxes(case):
    model = case.model
    for _, recording in case.runs:
        image, size = map(torch.tensor, canvas_of(recording))
        assert_map(recording, "input", model.pyramid.normalise(image, size)[0].numpy(), 1e-5)
        features = {**model.encode(image, size), "size": size}
        step = steps_of(recording) - 1
        recorded = {key.removeprefix(f"step{step}_"): value for key, value in recording.items()}
        boxes = tensor(as_boxes(recorded["boxes_in"]))
        queries, time = model.first_queries(boxes), None
        start = model.to_boxes(tensor(recorded.get("state", noise_in_our_rows(recording)[0])), features)
        np.testing.assert_allclose(start, boxes, atol=5e-3)
        if model.diffusion:
            time = model.time(torch.tensor([float(recording["timesteps"][step])]))
            np.testing.assert_allclose(time[0], recorded["time_emb"], atol=3e-4)
        for i, stage in enumerate(model.stages):
            wanted = as_boxes(recorded[f"stage{i}_boxes"])
            assert (box_levels(boxes[0], model.pool_spec(i)).numpy() == recorded[f"stage{i}_levels"]).all()
            queries, modulated = stage(model.pooling(i, features, boxes), queries, time)
            for deltas, limit in ((tensor(recorded[f"stage{i}_deltas"]), 5e-3), (stage.regress(modulated), 0.1)):
                assert box_errors(model.apply_deltas(i, boxes, deltas, size)[0].numpy(), wanted)[0].max() <= limit
            boxes = tensor(wanted)
        np.testing.assert_allclose(stage.classify(modulated)[0], recorded["logits"], atol=2e-3, rtol=0)


def test_next_state_and_postprocessing_from_recorded_outputs(case):
    for bundle, recording in case.runs:
        steps, features = steps_of(recording), {"size": torch.tensor(canvas_of(recording)[1])}
        boxes = np.stack([as_boxes(recording[f"step{s}_stage5_boxes"]) for s in range(steps)])
        for s, (_, clean_weight, state_weight, sigma) in enumerate(ddim_coefficients(steps)[:-1]):
            keep, state = recording[f"step{s}_keep"], recording[f"step{s}_state"]
            clean = case.model.to_state(tensor(boxes[s]), tensor(state), features)[0].numpy()
            next_state = (clean_weight * clean + state_weight * state)[keep] + sigma * recording[f"noise_{2 * s + 1}"]
            np.testing.assert_allclose(next_state, recording[f"step{s + 1}_state"][: keep.sum()], atol=1e-5)
        if "step0_angle_bin" in recording:
            boxes[..., 4] = np.radians([recording[f"step{s}_angle_bin"] - 89.5 for s in range(steps)])
        scores = torch.tensor(np.stack([recording[f"step{s}_logits"] for s in range(steps)])).sigmoid().numpy()
        settings, pooled = Settings(bundle.manifest, steps, boxes.shape[1]), pooled_by_upstream(case, steps)
        detections = to_detections(suppress(boxes[:pooled], scores[:pooled], settings), case.image.shape, settings)
        assert matched_share(detections, recording, pixels=1e-3) == 1


class CutHead:
    """The head without the plugin: its pieces, here on ONNX Runtime, and between them the kernel's source."""

    def __init__(self, bundle):
        plan = cut_at_poolings(load(bundle.read("head.onnx")))
        self._plan = [part if isinstance(part, Pooling) else Session(serialise(part)) for part in plan]

    def __call__(self, tensors):
        tensors = dict(tensors)
        for part in self._plan:
            if isinstance(part, Pooling):
                boxes, *maps = (torch.from_numpy(tensors[name]) for name in (part.boxes, *part.maps))
                tensors[part.output] = kernels.roi_align(maps, boxes, part.spec).numpy()
            else:
                tensors |= part(tensors)
        return {name: tensors[name] for name in ("boxes", "scores", "next_state")}


@pytest.mark.parametrize("name", ["torch", "onnxruntime", "cut head"])
def test_every_recording_through_the_sampling_loop(case, name, simulated_kernels):
    if name == "cut head":
        backend = OnnxRuntimeBackend(Session(case.bundle.read("backbone.onnx")), CutHead(case.bundle))
    else:
        backend = open_backend(case.bundle, name, "fp32")
    for bundle, recording in case.runs:
        noise, steps = noise_in_our_rows(recording), steps_of(recording)
        settings = Settings(bundle.manifest, steps, noise.shape[1])
        job = Job([case.image], settings)
        with backend.active():
            graphs = backend.graphs(job.shape)
            inputs = [graphs.put(x) for x in (job.pixels(), job.sizes, noise[:, None], settings.coefficients)]
            features = graphs.backbone(*inputs[:2])
            for level, cells in features.items():
                assert_map(recording, level, graphs.get(cells)[0].transpose(2, 0, 1))
            sampled = denoise(graphs.head, {**features, "size": inputs[1]}, *inputs[2:])
            results = [(graphs.get(step.boxes)[0], graphs.get(step.scores)[0]) for step in sampled]

        (boxes, scores), wanted = results[0], as_boxes(recording["step0_stage5_boxes"])
        if "step0_angle_bin" in recording:
            assert (np.round(np.degrees(boxes[:, 4]) + 89.5) == recording["step0_angle_bin"]).mean() >= 0.99
            boxes = boxes * [1, 1, 1, 1, 0]
        pixels, angles = box_errors(boxes, wanted)
        median, most = (0.25, 2) if "rediffdet" in case.name and job.shape.width == 1024 else (0.05, 0.5)
        assert np.median(pixels) <= median and (pixels <= most).mean() >= 0.97 and (angles <= 5e-3).mean() >= 0.97
        # Sparse R-CNN's logits reach -23. ONNX Runtime's sigmoid is exact to 1e-7, so scores cannot give those back.
        floor = -10 if case.name == "sparse_rcnn_mmdet_r50" else -np.inf
        recovered = torch.tensor(scores).double().logit().numpy()
        logits = abs(recovered.clip(floor) - recording["step0_logits"].clip(floor)).max(1)
        assert np.median(logits) <= 5e-3 and (logits <= 0.05).mean() >= 0.97

        pooled = (np.stack(part) for part in zip(*results[: pooled_by_upstream(case, steps)], strict=True))
        detections = to_detections(suppress(*pooled, settings), case.image.shape, settings)
        assert matched_share(detections, recording) >= (0.97 if steps == 1 else 0.95)


def test_one_step_through_the_detector_then_other_settings(case):
    detector, recording = Detector(case.bundle.path, "onnxruntime"), case.runs[0][1]
    assert matched_share(detector(case.image, noise=recording.get("noise_0"), score=0), recording) >= 0.97
    strip = case.image[:40]
    if case.model.spec.learnt_boxes:
        assert len(detector(strip, score=0)) == 100
    elif case.model.diffusion:
        assert len(detector(strip, boxes=50, steps=8, score=0)) > 50
    else:
        assert 900 < len(detector(strip, boxes=4000, score=0)) <= 4000
        with pytest.raises(DiffdetError, match="rediffdet-baseline, which makes one pass"):
            detector(strip, steps=2)


@pytest.mark.parametrize(
    "runs", [slice(1), pytest.param(slice(1, None), marks=pytest.mark.slow)], ids=["first", "rest"]
)
def test_recordings_through_the_one_file_detector(case, runs):
    for bundle, recording in case.runs[runs]:
        noise, steps, image = noise_in_our_rows(recording), steps_of(recording), recording["resized_rgb"]
        pooled, (height, width) = pooled_by_upstream(case, steps), image.shape[:2]
        package = Package.of(
            Settings(bundle.manifest, pooled, noise.shape[1]), width, height, 1, pooled * noise.shape[1]
        )
        vars(package.settings).update(noise=noise, coefficients=ddim_coefficients(steps)[:pooled])
        (rows,) = run_package(serialise(assemble(BundleAtPrecision(bundle, "fp32"), package)), [image])
        # In the resized image's pixels, since the two axes' scales differ and the file may have swapped w and h.
        scale = [width / case.image.shape[1], height / case.image.shape[0]]
        resized = {**recording, "det_boxes": as_boxes(recording["det_boxes"]) * [*scale, *scale, 1]}
        share = matched_share(as_detections(rows, bundle.manifest), resized, pixels=0.5 * min(scale))
        print(f"{case.name}, {width}x{height}, {steps} steps: {share:.2%} matched")
        assert share >= (0.97 if steps == 1 else 0.95)


def test_tensorrt_compiles_the_graphs_in_int8(case):
    # The rest of an INT8 graph is in FP16, so this covers both. The two pyramids are compiled once each.
    with_backbone = case.name in ("rediffdet_baseline_r50", "diffusiondet_r50")
    assert min(compile_in_int8(case.bundle, case.image[:40], with_backbone)) > 20e6


def test_the_baselines_coders_at_their_clamps(ops):
    got = coders.midpoints(tensor(as_boxes(ops["midpoint_boxes"])), tensor(ops["midpoint_deltas"]))
    pixels, angles = box_errors(got[0].numpy(), ops["midpoint_out"])
    assert pixels.max() <= 5e-3 and angles.max() <= 1e-4
    got = coders.oriented(tensor(ops["xywht_boxes"]), tensor(ops["xywht_deltas"]), tensor(ops["xywht_image_hw"]))
    pixels, angles = box_errors(got[0].numpy(), ops["xywht_out"])
    assert pixels.max() <= 5e-3 and angles.max() <= 1e-4
