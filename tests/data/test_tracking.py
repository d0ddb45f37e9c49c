"""Each object keeps one id, and its angle does not jump."""

import json
import math

import numpy as np
import pytest
from diffdet import Detections, Tracker
from diffdet.data.images import read_image
from diffdet.data.labels import read_dataset
from diffdet.data.video import video_writer
from diffdet.geometry import le90

pytest.importorskip("trackers")
BLANK = np.zeros((64, 64, 3), np.uint8)


def detections(boxes, labels):
    boxes = le90(np.array(boxes, np.float32).reshape(-1, 5))
    return Detections(boxes, np.full(len(boxes), 0.2, np.float32), np.array(labels, np.int64), ("car", "van"))


@pytest.mark.parametrize("period", [0.04, 3])
def test_a_turning_object_whose_class_flickers_is_one_track_at_any_rate(period):
    tracker, angles = Tracker(), np.arange(0, 7, 0.2)
    tracked = [
        tracker.update(detections([100 + 3 * n, 100, 40, 20, angle], [n % 4 == 0]), BLANK, n * period)[0]
        for n, angle in enumerate(angles)
    ]
    assert {detection.id for detection in tracked} == {0} and tracker.counts == {"car": 1}
    np.testing.assert_allclose([detection.box[4] for detection in tracked], angles, atol=1e-5)


def test_a_glimpse_has_no_id_a_short_gap_keeps_one_and_ended_tracks_still_count():
    tracker, car, van = Tracker(), [50, 50, 40, 20, 0], [300, 50, 40, 20, 0]

    def ids(boxes, labels):
        return [record["id"] for record in tracker.update(detections(boxes, labels), BLANK).to_records()]

    assert [ids([car], [0]), ids([van, car], [1, 0]), ids([], []), ids([car], [0])] == [[0], [None, 0], [], [0]]
    assert not any(ids([], []) for _ in range(40))
    assert [ids([van], [1]), ids([van], [1])] == [[None], [1]]
    assert tracker.counts == {"car": 1, "van": 1} and len(tracker._tracks) == 1


def test_panning_over_a_still_frame_gives_each_car_one_id(cli, shared, tmp_path):
    """The camera swings to and fro by up to 25 pixels a frame, and cars enter and leave the view."""
    samples = read_dataset(shared / "data/hit_uav/train")
    sample = max(samples, key=lambda candidate: list(candidate.names).count("car"))
    image, cars = read_image(sample.image), sample.boxes[np.array(sample.names) == "car"]
    offsets = [(round(128 - 128 * math.cos(n / 5)), 4 * n) for n in range(24)]
    with video_writer(tmp_path / "pan.mp4", 10) as add:
        for x, y in offsets:
            add(image[y : y + 384, x : x + 384])
    code, _, err = cli("detect", tmp_path / "pan.mp4", "--track", "--classes", "car", "--out", tmp_path)
    lines = map(json.loads, (tmp_path / "pan.mp4.jsonl").read_text().splitlines())
    ids, seen = set(), set()
    for offset, line in zip(offsets, lines, strict=True):
        for record in line["detections"]:
            if record["id"] is not None:
                ids.add(record["id"])
                seen.add(np.linalg.norm(cars[:, :2] - offset - record["box"][:2], axis=1).argmin())
    print(f"{len(ids)} ids for {len(seen)} of {len(cars)} cars")
    assert code == 0 and f"distinct objects: car {len(ids)}" in err
    assert len(seen) >= 10 and 0.9 * len(seen) <= len(ids) <= 1.2 * len(seen)
