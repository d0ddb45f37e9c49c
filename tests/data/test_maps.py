"""GeoJSON lies where the objects do, anywhere on Earth."""

import json

import numpy as np
import pytest
from diffdet import Detections, DiffdetError
from diffdet.data.formats import geojson
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from shapely.geometry import Polygon, shape
from support import write_geotiff

rasterio = pytest.importorskip("rasterio")
from diffdet.data.maps import geojson_geometry, to_wgs84  # noqa: E402
from rasterio.warp import transform  # noqa: E402

BLANK = np.zeros((8, 8, 1), np.uint8)


def assert_valid(geometry):
    for part in getattr(shape(geometry), "geoms", [shape(geometry)]):
        assert part.is_valid and part.exterior.is_ccw and -180 <= part.bounds[0] < part.bounds[2] <= 180


@given(st.sampled_from([-180, 0, 179.99, 180, 200, 360]), st.floats(-0.02, 0.02), st.floats(0, 6.3), st.booleans())
def test_outlines_are_in_range_anticlockwise_and_cut_at_the_antimeridian(longitude, shift, angle, clockwise):
    turns = angle + np.array([0, 0.5, np.pi, np.pi + 0.5]) * (-1 if clockwise else 1)
    outline = np.c_[longitude + round(shift, 4) + 0.01 * np.cos(turns), 60 + 0.01 * np.sin(turns)].round(8)
    wrapped = np.c_[(outline[:, 0] + 180) % 360 - 180, outline[:, 1]]
    for geometry in (geojson_geometry(outline), geojson_geometry(wrapped)):
        assert_valid(geometry)
        assert shape(geometry).area == pytest.approx(Polygon(outline).area, rel=1e-5)


def test_an_outline_round_a_pole():
    geometry = geojson_geometry(np.array([[10.0, -89], [100, -89], [-170, -89], [-80, -89]]))
    assert_valid(geometry)
    assert shape(geometry).area == pytest.approx(360)


@pytest.mark.parametrize(("longitude", "latitude"), [(20, 0), (20, 70), (20, 75), (180, 75), (-179.9, -60), (0, 89.5)])
def test_a_sentinel_1_grid_is_met_to_within_a_pixel_at_and_between_its_points(tmp_path, longitude, latitude):
    """250 x 170 km in pixels of 10 m, along an oblique orbit, with 21 x 10 control points."""
    swath = f"+proj=omerc +lat_0={latitude or 0.1} +lonc={longitude} +alpha=-15 +gamma=0 +datum=WGS84"

    def truth(pixels):
        return np.column_stack(transform(swath, "EPSG:4326", *((pixels - [12_500, 8_500]) * [10, -10]).T))

    grid = np.stack(np.meshgrid(np.linspace(0, 25_000, 21), np.linspace(0, 17_000, 10)), -1).reshape(-1, 2)
    points = [
        rasterio.control.GroundControlPoint(y, x, *position) for (x, y), position in zip(grid, truth(grid), strict=True)
    ]
    path = write_geotiff(tmp_path / "a.tif", BLANK, transform=None, crs="EPSG:4326", gcps=points)
    pixels = np.vstack([grid, np.random.default_rng(0).uniform(0, (25_000, 17_000), (500, 2))])
    metres = [
        np.array(transform("EPSG:4326", swath, *degrees.T)) for degrees in (to_wgs84(path, pixels), truth(pixels))
    ]
    assert np.linalg.norm(metres[0] - metres[1], axis=0).max() < 10


@pytest.mark.parametrize(
    "profile",
    [
        {"crs": "EPSG:4326"},  # metres, said to be degrees
        {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-4, 0, 40, 0, -1e-4, 116)},  # the axes swapped
        {"transform": rasterio.Affine(1, 0, 5e5, 0, -1, 6e7)},
        {"transform": rasterio.Affine(1, 0, 5e8, 0, -1, 6e6)},
        {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'},
        {"transform": None, "gcps": [rasterio.control.GroundControlPoint(n, n, 4e5 + n, 6e6) for n in range(4)]},
    ],
)
def test_impossible_places_are_refused(tmp_path, profile):
    with pytest.raises(DiffdetError, match=r"a\.tif cannot be placed"):
        geojson(write_geotiff(tmp_path / "a.tif", BLANK, **profile), Detections.none(("ship",)))


@pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
def test_a_turned_image_is_placed_by_its_stored_pixels(tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (100, 40)).save(tmp_path / name, exif=exif)
    (tmp_path / f"{name}.aux.xml").write_text(
        "<PAMDataset><SRS>EPSG:4326</SRS><GeoTransform>10,0.01,0,50,0,-0.01</GeoTransform></PAMDataset>"
    )
    detections = Detections(np.float32([[10, 70, 4, 2, 0]]), np.ones(1), np.zeros(1, int), ("ship",))
    centre = shape(geojson(tmp_path / name, detections)["features"][0]["geometry"]).centroid
    assert (centre.x, centre.y) == pytest.approx((10.7, 49.7))


def test_the_field_files(cli, shared, tmp_path):
    assert cli("detect", shared / "field/geojson-*/*.tif", "--out", tmp_path, "--format", "geojson")[0] == 0
    by_file = {
        path.name: [feature["geometry"] for feature in json.loads(path.read_text())["features"]]
        for path in tmp_path.rglob("*.geojson")
    }
    for geometries in by_file.values():
        for geometry in geometries:
            assert_valid(geometry)
    for name, centre in (("lon360", (-159.991, 19.992)), ("rpc", (14.9912, 40.0034))):
        centres = np.array([shape(geometry).centroid.coords[0] for geometry in by_file[f"{name}.tif.geojson"]])
        assert abs(centres - centre).max(1).min() < 3e-4
    assert [
        len(geometry["coordinates"]) for geometry in by_file["dateline.tif.geojson"] if "Multi" in geometry["type"]
    ] == [2]
