"""Neither a blemish nor an encoding changes what a model sees of a deep image."""

import cv2
import numpy as np
import pytest
from diffdet import Detector, DiffdetError
from diffdet.data.images import as_rgb, read_image
from diffdet.data.levels import ReadOptions
from diffdet.data.simulation import radar_scene
from diffdet.geometry import iou
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import write_geotiff

NOISE = np.random.default_rng(0).normal(size=(256, 320))
TERRAIN = cv2.GaussianBlur(NOISE, (0, 0), 8)
THERMAL = (7500 + 150 * TERRAIN / TERRAIN.std() + 4 * NOISE).astype(np.uint16)
BLEMISHES = {
    "hot patch": (np.s_[40:48, 50:58], 16383),
    "warm, noisy patch": (np.s_[40:56, 50:66], 9000 + 30 * NOISE[:16, :16]),
    "cold patch": (np.s_[40:48, 50:58], 3000),
    "dead column": (np.s_[:, 100], 0),
    "stuck column": (np.s_[:, 100], 8300),
    "telemetry row": (np.s_[-1], np.random.default_rng(0).integers(0, 16384, 320)),
    "telemetry rows, half empty": (np.s_[:3], np.random.default_rng(0).integers(-9000, 9000, (3, 320)).clip(0)),
    "black border": (np.s_[:, :120], 0),
    "white border": (np.s_[:40], 65535),
    "hot pixels": (np.s_[::17, ::19], 12000),
}
AMPLITUDE = (radar_scene(256, 256)[0][..., 0] + NOISE[:, :256].clip(-2, 2) / 4).astype(np.float32) / 255
AMPLITUDE[AMPLITUDE > 0.99] *= np.exp(abs(NOISE[:, :256]))[AMPLITUDE > 0.99]  # scatterers, which 8 bits had clipped


def assert_alike(image, wanted, within):
    assert abs(image.astype(int) - wanted).mean() <= within


@pytest.mark.parametrize("names", [*([name] for name in BLEMISHES), list(BLEMISHES)], ids=", ".join)
@pytest.mark.parametrize("unit", [lambda x: x, lambda x: x / np.float32(40) - 200], ids=["counts", "frost"])
def test_a_blemish_does_not_set_the_levels(names, unit):
    frame, intact = THERMAL.copy(), np.ones(THERMAL.shape, bool)
    for region, value in map(BLEMISHES.get, names):
        frame[region], intact[region] = value, False
    image, wanted = as_rgb(unit(frame)), as_rgb(np.ma.array(THERMAL, mask=~intact))
    assert image.levels.encoding == "linear" and wanted[intact].std() > 30
    assert_alike(image[intact], wanted[intact], 2)


@pytest.mark.parametrize("value", [0, 16383])
@pytest.mark.parametrize("line", [np.s_[:, 100], np.s_[100]], ids=["column", "row"])
def test_a_dead_line_is_filled_in_but_no_data_stays_black(line, value):
    frame = THERMAL.copy()
    frame[line] = value
    assert_alike(as_rgb(frame)[line], as_rgb(THERMAL)[line], 2)
    assert not as_rgb(np.ma.masked_equal(frame, value))[line].any()


def test_a_scene_that_is_measured_in_blocks_gets_the_levels_of_its_frames():
    scene = np.tile(THERMAL[:255, :319], (9, 7))
    scene[2100:2140, 2100:2140] = 16383
    assert as_rgb(scene).levels[:2] == pytest.approx(as_rgb(THERMAL).levels[:2], abs=8)


def test_a_picture_less_its_mean_is_not_taken_for_decibels():
    assert as_rgb(60 * TERRAIN / TERRAIN.std() + 5 * NOISE - 30).levels.encoding == "linear"


def test_small_warm_objects_on_an_even_field_keep_their_shading():
    people = cv2.GaussianBlur(np.pad(np.ones((12, 6)), ((100, 144), (100, 214))), (0, 0), 1.5)
    image = as_rgb((7000 + 4 * NOISE + 600 * people).astype(np.uint16))
    assert image[:50].std() < 8 and image.max() == 255


@pytest.mark.parametrize(
    ("encoding", "samples"),
    [("power", AMPLITUDE**2), ("power", AMPLITUDE**2 * 1e7), ("decibels", 20 * np.log10(AMPLITUDE))],
)
@pytest.mark.parametrize("border", [None, 0, -9999])
def test_radar_looks_the_same_in_any_encoding(encoding, samples, border):
    wanted = as_rgb(AMPLITUDE)
    assert wanted.levels.encoding == "linear" and 0.5 < wanted.levels.high < 1.5
    image = as_rgb(samples if border is None else np.pad(samples, ((0, 60), (0, 0)), constant_values=border))
    assert image.levels.encoding == encoding
    assert_alike(image[:256], wanted, 1)


def test_decibels_that_are_scaled_or_positive(tmp_path):
    rasterio, decibels = pytest.importorskip("rasterio"), 20 * np.log10(AMPLITUDE)
    with rasterio.open(write_geotiff(tmp_path / "a.tif", (100 * decibels[..., None]).astype(np.int16)), "r+") as file:
        file.scales = [0.01]
    assert_alike(read_image(tmp_path / "a.tif"), as_rgb(AMPLITUDE), 1)
    assert_alike(as_rgb(decibels + 60, ReadOptions(encoding="decibels")), as_rgb(AMPLITUDE), 1)


def test_given_levels_are_linear_unless_an_encoding_is_given_too():
    samples = np.float32([[-20, -10, 0]])
    assert as_rgb(samples, ReadOptions(levels=(-20, 0)))[0, :, 0].tolist() == [0, 128, 255]
    assert as_rgb(samples, ReadOptions(levels=(-20, 0), encoding="decibels"))[0, :, 0].tolist() == [0, 61, 255]
    with pytest.raises(DiffdetError, match="encoding must be"):
        ReadOptions(encoding="log")


@given(
    st.sampled_from(["u2", "i4", "f2", "f4", "f8"]).flatmap(
        lambda kind: arrays(kind, array_shapes(min_dims=2, max_dims=2))
    ),
    st.sampled_from([None, "power", "decibels"]),
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_samples_get_levels_that_can_be_given_again(samples, encoding):
    image = as_rgb(samples, ReadOptions(encoding=encoding))
    again = as_rgb(samples, ReadOptions(levels=image.levels[:2], encoding=image.levels.encoding))
    np.testing.assert_array_equal(image, again)


@pytest.mark.parametrize("shape", [(3, 64, 96), (1, 64, 96), (13, 64, 96), (40, 64, 96)])
@pytest.mark.parametrize("bands", [None, (1,), (3, 2, 1)])
def test_channels_first_arrays_are_refused(shape, bands):
    with pytest.raises(DiffdetError, match="bands first"):
        as_rgb(np.zeros(shape, np.uint8), ReadOptions(bands))


def test_stream_refuses_one_image_at_once_and_takes_a_stack():
    detector, image = Detector(), np.zeros((64, 96, 3), np.uint8)
    for one in (image, image[..., 0], "a.png"):
        with pytest.raises(DiffdetError, match="several images"):
            detector.stream(one)
    assert [seen.shape for seen, _ in detector.stream(np.stack([image] * 2))] == [image.shape] * 2


def test_a_hyperspectral_cube_is_not_taken_for_one():
    assert as_rgb(np.zeros((64, 64, 200), np.uint16), ReadOptions((90, 50, 20))).shape == (64, 64, 3)


@pytest.mark.parametrize(
    ("clean", "others"),
    [
        ("radar-levels/clean.tif", ["amplitude.tif", "power.tif", "decibels.tif"]),
        ("thermal-levels/clean.png", ["hot_8x8.png"]),
        ("tiff-16-bit-orientation/orient8.tif", ["orient16.tif"]),
        ("tiff-16-bit-orientation/orient8.tif", ["../geotiff-4-bit/nbits4.tif"]),
        ("tiff-16-bit-orientation/orient8.tif", ["../geotiff-fifth-band-alpha/alpha5.tif"]),
    ],
)
def test_the_field_files_give_the_clean_files_objects(shared, clean, others):
    path, detector = shared / "field" / clean, Detector()
    # Each file is read at the default score. What barely passes it in the clean one is a toss of a coin.
    wanted = detector(path, score=detector.settings().score + 0.1)
    assert len(wanted) >= 2
    for detections in detector([path.parent / name for name in others]):
        overlaps = iou(wanted.boxes, detections.boxes) * (wanted.labels[:, None] == detections.labels)
        assert overlaps.max(1).min() > 0.5
