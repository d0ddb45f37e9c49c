import json

import numpy as np
import pytest
from diffdet import Detections, DiffdetError
from diffdet.data.formats import geojson
from diffdet.data.images import open_image, read_image
from diffdet.data.scenes import overview
from diffdet.data.simulation import radar_scene
from PIL import Image
from support import assert_refused, random_boxes, write_geotiff

rasterio = pytest.importorskip("rasterio")
NOISE = np.random.default_rng(0).integers(1, 4000, (300, 500, 5), np.uint16)


@pytest.mark.parametrize("tiled", [True, False])
def test_windows_share_the_whole_scenes_levels(tmp_path, tiled):
    samples = NOISE.copy()
    samples[:100] //= 8
    path = write_geotiff(tmp_path / "场景.tif", samples, tiled=tiled, compress="deflate")
    scene, whole = open_image(path), read_image(path)
    for window in (np.s_[0:90, 10:200], np.s_[0:90, 300:600], np.s_[250:300, 0:500]):
        np.testing.assert_array_equal(scene[window], whole[window])
    np.testing.assert_allclose(whole, samples[..., :3] * (255 / 4000), atol=1)
    assert overview(scene, 100)[0].shape == (60, 100, 3)


def test_no_data_is_black_and_does_not_set_the_levels(tmp_path):
    samples = NOISE[..., :1].astype(np.float32)
    samples[:150] = -9999
    image = read_image(write_geotiff(tmp_path / "a.tif", samples, nodata=-9999))
    assert not image[:150].any()
    np.testing.assert_allclose(image[150:, :, 0], samples[150:, :, 0] * (255 / 4000), atol=1)


def test_tagged_colours_and_palettes_are_followed(tmp_path):
    samples = (NOISE % 256).astype(np.uint8)
    with rasterio.open(write_geotiff(tmp_path / "a.tif", samples), "r+") as file:
        file.colorinterp = [rasterio.enums.ColorInterp[name] for name in ("gray", "blue", "green", "red", "undefined")]
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), samples[..., [3, 2, 1]])
    with rasterio.open(write_geotiff(tmp_path / "b.tif", samples[..., :1] * 0, photometric="palette"), "r+") as file:
        file.write_colormap(1, {0: (10, 20, 30)})
    assert read_image(tmp_path / "b.tif")[0, 0].tolist() == [10, 20, 30]


def test_jpeg_2000_is_read_by_window_and_refused_if_cut_short(tmp_path):
    path = tmp_path / "a.jp2"
    Image.fromarray(NOISE[..., 0]).save(path, tile_size=(128, 128))
    np.testing.assert_allclose(
        open_image(path)[50:200, 100:400][..., 1], NOISE[50:200, 100:400, 0] * 255.0 / 4000, atol=1
    )
    path.write_bytes(path.read_bytes()[:-30_000])
    with pytest.raises(DiffdetError, match=r"a\.jp2, which is damaged or cut short"):
        read_image(path)


def test_a_truncated_or_absurd_scene_is_refused_on_opening(tmp_path):
    path = write_geotiff(tmp_path / "cut.tif", NOISE, tiled=True)
    path.write_bytes(path.read_bytes()[:-300_000])
    with pytest.raises(DiffdetError, match=r"cut\.tif, which is damaged or cut short"):
        open_image(path)
    profile = {"tiled": True, "sparse_ok": True, "blockxsize": 8192, "blockysize": 8192, "dtype": "uint8"}
    with rasterio.open(
        tmp_path / "vast.tif", "w", "GTiff", 10**6, 10**6, 1, transform=rasterio.Affine.scale(2), **profile
    ):
        pass
    with pytest.raises(DiffdetError, match=r"vast\.tif is 1000000 x 1000000"):
        open_image(tmp_path / "vast.tif")


def assert_placed(path, to_pixels):
    boxes = random_boxes(np.random.default_rng(0), 50, extent=700)
    detections = Detections(boxes, np.ones(50, np.float32), np.zeros(50, int), ("ship",))
    for feature, outline in zip(geojson(path, detections)["features"], detections.corners, strict=True):
        ring = np.array(feature["geometry"]["coordinates"][0])
        assert (ring[0] == ring[4]).all() and np.linalg.det(np.diff(ring[:3], axis=0)) > 0
        assert np.linalg.norm(to_pixels(*ring[:4].T)[:, None] - outline, axis=2).min(0).max() < 0.01


@pytest.mark.parametrize("name", ["RGB.byte.tif", "sample_geotiff.tif"])
def test_geojson_agrees_with_rasterio(shared, name):
    from rasterio.transform import rowcol
    from rasterio.warp import transform

    path = shared / "data" / "formats" / "tiff" / name
    with rasterio.open(path) as file:
        assert read_image(path).std() > 10
        assert_placed(
            path,
            lambda *ring: np.column_stack(
                rowcol(file.transform, *transform("EPSG:4326", file.crs, *ring), op=float)[::-1]
            ),
        )


def test_geojson_from_control_points(tmp_path):
    points = [rasterio.control.GroundControlPoint(r, c, 10 + c / 1e4, 50 - r / 1e4) for r in (0, 300) for c in (0, 500)]
    path = write_geotiff(tmp_path / "a.tif", NOISE, transform=None, crs="EPSG:4326", gcps=points)
    assert_placed(path, lambda x, y: np.column_stack([x - 10, 50 - y]) * 1e4)


def test_detecting_in_a_deep_geotiff(cli, tmp_path):
    image, ships = radar_scene(128, 256)
    paths = [write_geotiff(tmp_path / f"{n}.tif", image[..., :1].astype(np.uint16) * n) for n in (8, 0)]
    assert cli("detect", *paths, "--out", tmp_path / "out", "--format", "geojson")[0] == 0
    counts = [len(json.loads((tmp_path / "out" / f"{n}.tif.geojson").read_text())["features"]) for n in (8, 0)]
    assert counts == [len(ships), 0]
    plain = write_geotiff(tmp_path / "plain.tif", image, crs=None)
    assert_refused(cli("detect", plain, "--out", tmp_path / "out", "--format", "geojson"), plain, "no georeference")
