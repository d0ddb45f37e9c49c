"""Convert an image's pixels to longitude and latitude, measure boxes on the ground, and build GeoJSON geometry."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer

from ..errors import DiffdetError, first_line, quietly
from . import gdal

MAX_CONTROL_POINTS = 3000  # fitting a spline takes cubic time
_WGS84 = CRS.from_epsg(4326)
_EARTH_CENTRED = CRS.from_epsg(4978)
_MAX_LONGITUDE = 370  # some grids count from 0 to 360, and a scene may reach past the end


class NoGeoreferenceError(DiffdetError):
    """The file has no transform, control points or RPCs."""


def to_wgs84(path: Path, points: np.ndarray) -> np.ndarray:
    """Convert points (..., 2), as x and y in a file's stored pixels, to longitude and latitude in degrees."""
    with gdal.open_metadata(path) as dataset:
        # The image's centre is added, so that the georeference is checked even without detections.
        pixels = np.vstack([points.reshape(-1, 2), [dataset.width / 2, dataset.height / 2]])
        try:
            coordinates = _georeference(dataset, pixels, path)
            _check_range(coordinates)
        except (*gdal.ERRORS, KeyError, ValueError) as error:
            raise DiffdetError(
                f"{path} cannot be placed on Earth ({first_line(error)}); correct its georeference"
            ) from error
    return coordinates[:-1].reshape(points.shape)


def _georeference(dataset: DatasetReader, pixels: np.ndarray, path: Path) -> np.ndarray:
    """Convert pixels (n, 2) to degrees by the file's transform, or else its control points, or else its RPCs."""
    controls, control_crs = dataset.gcps
    if dataset.crs and not dataset.transform.is_identity:
        matrix = np.reshape(dataset.transform[:6], (2, 3))
        if not np.linalg.det(matrix[:, :2]):
            raise ValueError("its pixels have no area")
        return _unproject(dataset.crs, pixels @ matrix[:, :2].T + matrix[:, 2])
    if controls and control_crs:
        return _by_control_points(controls, control_crs, pixels)
    if dataset.rpcs:
        # Without an elevation model, the ground is taken to lie at the scene's mean height.
        heights = np.full(len(pixels), dataset.rpcs.height_off)
        with quietly(), RPCTransformer(dataset.rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.01) as transformer:
            return np.column_stack(transformer.xy(pixels[:, 1], pixels[:, 0], heights, offset="ul"))
    raise NoGeoreferenceError(f"{path} has no georeference; leave out the format geojson")


def _transform(source: CRS, target: CRS, points: np.ndarray) -> np.ndarray:
    return np.column_stack(warp.transform(source, target, points[:, 0], points[:, 1]))


def _unproject(crs: CRS, points: np.ndarray) -> np.ndarray:
    """Convert points (n, 2) in `crs` to WGS84 longitude and latitude."""
    coordinates = _transform(crs, _WGS84, points)
    if crs.is_projected:
        # Far outside its area a projection wraps round, and gives coordinates that do not project back to the same
        # point. Only northings are compared, because eastings may validly wrap at the antimeridian.
        reprojected = _transform(_WGS84, crs, coordinates)
        if not np.allclose(reprojected[:, 1], points[:, 1], rtol=1e-3, atol=100):
            raise ValueError("it lies outside its projection")
    return coordinates


def _check_range(coordinates: np.ndarray) -> None:
    in_range = (abs(coordinates) <= (_MAX_LONGITUDE, 90)).all(1)
    if not in_range.all():
        longitude, latitude = coordinates[~in_range][0]
        raise ValueError(f"it gives longitude {longitude:.6g}, latitude {latitude:.6g}")


def _by_control_points(controls: list[GroundControlPoint], crs: CRS, pixels: np.ndarray) -> np.ndarray:
    """Convert pixels (n, 2) to degrees with a thin-plate spline, which passes through every control point.

    The spline is most accurate where the mapping is nearly affine. So it is fitted in the file's coordinates or in a
    local plane, whichever is nearer to that.
    """
    if len(controls) > MAX_CONTROL_POINTS:
        raise ValueError(f"it has over {MAX_CONTROL_POINTS} control points")
    grid = np.array([(point.col, point.row, 1) for point in controls], float)
    ground = np.array([(point.x, point.y) for point in controls], float)
    if np.linalg.matrix_rank(grid) < 3:
        raise ValueError("its control points lie on one line")
    coordinates = _unproject(crs, ground)
    _check_range(coordinates)
    # A plane tangent to the Earth at the scene's centre has no discontinuity at the antimeridian or a pole.
    longitude, latitude = coordinates[np.argmin(np.linalg.norm(grid - grid.mean(0), axis=1))]
    local = CRS.from_dict(proj="aeqd", lon_0=longitude, lat_0=latitude, datum="WGS84")
    planes = [(crs, ground), (local, _transform(_WGS84, local, coordinates))]
    crs, ground = min(planes, key=lambda plane: _affine_error(grid, plane[1]))
    fitted = [GroundControlPoint(row, column, x, y) for (column, row, _), (x, y) in zip(grid, ground, strict=True)]
    with quietly(), GCPTransformer(fitted, tps=True) as transformer:
        return _unproject(crs, np.column_stack(transformer.xy(pixels[:, 1], pixels[:, 0], offset="ul")))


def _affine_error(grid: np.ndarray, ground: np.ndarray) -> float:
    """Return the residual of the best affine map from `grid` to `ground`, relative to the spread of `ground`."""
    residuals = ground - grid @ np.linalg.lstsq(grid, ground, rcond=None)[0]
    return float(np.linalg.norm(residuals) / (np.linalg.norm(ground - ground.mean(0)) + 1e-30))


def measure_boxes(outlines: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Measure boxes on the WGS84 ellipsoid, given their corners (n, 4, 2) and centres (n, 2) in degrees.

    Returns (n, 3): the longer and the shorter side in metres, and the longer one's bearing, in degrees clockwise from
    true north, from 0 to 180. Sides are straight lines, which over 100 km are a metre shorter than the arc.
    """
    points = outlines.reshape(-1, 2)
    earth_centred = warp.transform(_WGS84, _EARTH_CENTRED, points[:, 0], points[:, 1], np.zeros(len(points)))
    a, b, c, d = np.column_stack(earth_centred).reshape(-1, 4, 3).transpose(1, 0, 2)
    axes = np.stack([b + c - a - d, c + d - a - b], 1) / 2  # between the middles of opposite sides
    sides = np.linalg.norm(axes, axis=2)
    x, y, z = axes[np.arange(len(axes)), sides.argmax(1)].T  # where pixels are not square, it may be the box's h
    longitude, latitude = np.radians(centres).T
    east = y * np.cos(longitude) - x * np.sin(longitude)
    north = z * np.cos(latitude) - (x * np.cos(longitude) + y * np.sin(longitude)) * np.sin(latitude)
    return np.column_stack([sides.max(1), sides.min(1), np.degrees(np.arctan2(east, north)) % 180])


def geojson_geometry(outline: np.ndarray) -> dict[str, Any]:
    """Return a convex outline (n, 2) in degrees as RFC 7946 asks: closed, anticlockwise, cut at the antimeridian."""
    ring = np.vstack([outline, outline[:1]])
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    if abs(ring[-1, 0] - ring[0, 0]) > 180:  # it goes round a pole, and is closed along it
        pole = math.copysign(90, ring[0, 1])
        ring = np.vstack([ring, (ring[-1, 0], pole), (ring[0, 0], pole), ring[0]])
    x, y = (ring - ring[0]).T
    if x[:-1] @ y[1:] < x[1:] @ y[:-1]:  # the shoelace formula gives a negative area, so it is clockwise
        ring = ring[::-1]
    # Count the whole turns of 360 degrees by which its western and eastern ends lie outside [-180, 180].
    first, last = math.floor((ring[:, 0].min() + 180) / 360), math.ceil((ring[:, 0].max() - 180) / 360)
    if last <= first:
        return {"type": "Polygon", "coordinates": [(ring - (360 * first, 0)).round(10).tolist()]}
    parts = [_clip(_clip(ring - (360 * turn, 0), -180), 180) for turn in range(first, last + 1)]
    return {"type": "MultiPolygon", "coordinates": [[part.round(10).tolist()] for part in parts]}


def _clip(ring: np.ndarray, meridian: float) -> np.ndarray:
    """Return the part of a closed ring that lies on Greenwich's side of a meridian."""
    beyond = (ring[:, 0] - meridian) * np.sign(meridian)
    kept = []
    for start, end, start_beyond, end_beyond in zip(ring, ring[1:], beyond, beyond[1:], strict=False):
        if start_beyond <= 0:
            kept.append(start)
        if start_beyond * end_beyond < 0:
            fraction = start_beyond / (start_beyond - end_beyond)
            kept.append((meridian, start[1] + fraction * (end[1] - start[1])))
    return np.array([*kept, kept[0]])
