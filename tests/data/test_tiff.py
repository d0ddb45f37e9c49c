"""Every tag that changes what a pixel means gives the same picture through Pillow and through GDAL."""

import struct

import numpy as np
import pytest
from diffdet import Detections, DiffdetError
from diffdet.data.formats import geojson
from diffdet.data.images import open_image, read_image
from diffdet.data.levels import ReadOptions
from PIL import Image, ImageOps
from support import write_geotiff

rasterio = pytest.importorskip("rasterio")
RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = RGB[..., :1]
OPAQUE = np.broadcast_to(np.arange(40)[:, None] >= 8, GREY.shape)
PHOTOMETRIC, ORIENTATION, COLOUR_MAP, EXTRA, SAMPLE_FORMAT, PIXEL_SCALE = 262, 274, 320, 338, 339, 33550


def write_tiff(path, samples, tags, bits=None, order="<"):
    """A TIFF in one strip, with exactly these tags beside the necessary ones."""
    height, width, count = samples.shape
    bits = bits or 8 * samples.itemsize
    data = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    if bits % 8:
        planes = (samples[..., None] >> np.arange(bits)[::-1]) & 1
        data = np.packbits(planes.reshape(height, -1).astype(np.uint8), axis=1).tobytes()
    tags = {256: width, 257: height, 258: [bits] * count, 259: 1, PHOTOMETRIC: 1, 273: 8, 277: count, **tags}
    tags |= {278: height, 279: len(data)}
    entries = b""
    for tag, values in sorted(tags.items()):
        kind, code = {PIXEL_SCALE: (12, "d"), 273: (4, "I"), 279: (4, "I")}.get(tag, (3, "H"))
        values = np.ravel(values).tolist()
        packed = struct.pack(f"{order}{len(values)}{code}", *values)
        if len(packed) > 4:
            data, packed = data + packed, struct.pack(f"{order}I", 8 + len(data))
        entries += struct.pack(f"{order}HHI", tag, kind, len(values)) + packed.ljust(4, b"\0")
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    return path


@pytest.fixture(params=[{}, {PIXEL_SCALE: [1, 1, 0]}], ids=["plain", "georeferenced"])
def tiff(request, tmp_path):
    """A georeference sends the same samples to GDAL."""
    return lambda samples, tags, **how: write_tiff(tmp_path / "a.tif", samples, {**tags, **request.param}, **how)


def assert_shows(path, wanted, within=0, read_options=None):
    wanted = np.broadcast_to(wanted, (*wanted.shape[:2], 3))
    np.testing.assert_allclose(read_image(path, read_options or ReadOptions()).astype(int), wanted, atol=within)


def deep(samples):
    return samples.astype(np.uint16) * 257


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16])
def test_bit_depth_and_which_end_is_white(tiff, bits, white_is_zero, order):
    full = 2**bits - 1
    stored = (GREY * (full / 255)).round().astype(np.uint16 if bits > 8 else np.uint8)
    path = tiff(full - stored if white_is_zero else stored, {PHOTOMETRIC: 1 - white_is_zero}, bits=bits, order=order)
    assert_shows(path, (stored * (255 / full)).round())


def test_signed_and_floating_samples(tiff):
    assert_shows(tiff((GREY.astype(int) - 128).astype(np.int8), {SAMPLE_FORMAT: 2}), GREY)
    assert_shows(tiff(1 - GREY / np.float32(255), {SAMPLE_FORMAT: 3, PHOTOMETRIC: 0}), GREY)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_palette(tiff, bits):
    palette, indices = RGB.reshape(-1, 3)[: 2**bits], GREY >> 8 - bits
    assert_shows(tiff(indices, {PHOTOMETRIC: 3, COLOUR_MAP: deep(palette).T}, bits=bits), palette[indices[..., 0]])


def test_inks(tiff):
    inks = np.dstack([255 - RGB, GREY[::-1] // 2])
    wanted = RGB * (1 - inks[..., 3:] / 255)
    assert_shows(tiff(inks, {PHOTOMETRIC: 5, ORIENTATION: 3}), wanted[::-1, ::-1], 1)
    assert_shows(tiff(deep(inks), {PHOTOMETRIC: 5}), wanted, 1, ReadOptions(levels=(0, 65535)))


def test_luma_and_lab(tiff):
    luma = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    assert_shows(tiff(luma, {PHOTOMETRIC: 6, 530: [1, 1]}), RGB, 4)
    red_and_white = read_image(tiff(np.uint8([[[138, 81, 70], [255, 0, 0]]]), {PHOTOMETRIC: 8}))
    np.testing.assert_allclose(red_and_white.astype(int), [[[255, 0, 0], [255, 255, 255]]], atol=8)


@pytest.mark.parametrize(("photometric", "samples"), [(32803, GREY), (8, deep(RGB)), (5, RGB)])
def test_colours_that_cannot_be_shown_are_refused(tiff, photometric, samples):
    with pytest.raises(DiffdetError, match=f"a.tif has .* interpretation {photometric}"):
        open_image(tiff(samples, {PHOTOMETRIC: photometric}))


@pytest.mark.parametrize("depth", [np.asarray, deep], ids=["8", "16"])
@pytest.mark.parametrize(
    ("colours", "extras"), [(GREY, [2]), (GREY, [2, 0]), (RGB, [2]), (RGB, [0, 2]), (RGB, [2, 0]), (RGB, [0, 0, 0, 2])]
)
def test_alpha_in_any_band(tiff, depth, colours, extras):
    bands = [OPAQUE * np.uint8(255) if kind == 2 else GREY[::-1] for kind in extras]
    path = tiff(depth(np.dstack([colours, *bands])), {PHOTOMETRIC: 2 if colours is RGB else 1, EXTRA: extras})
    assert_shows(path, colours * OPAQUE, 1)


def test_premultiplied_alpha_and_alpha_that_is_asked_for_as_data(tiff):
    assert_shows(tiff(np.dstack([RGB // 2, GREY * 0 + 128]), {PHOTOMETRIC: 2, EXTRA: 1}), RGB, 3)
    stored = np.dstack([RGB, OPAQUE * np.uint8(99)])
    assert_shows(tiff(stored, {PHOTOMETRIC: 2, EXTRA: 2}), stored[..., [3, 0, 1]], read_options=ReadOptions((4, 1, 2)))


@pytest.mark.parametrize("depth", [np.asarray, deep], ids=["8", "16"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_also_by_window(tiff, depth, orientation):
    picture = Image.fromarray(RGB)
    picture.getexif()[ORIENTATION] = orientation
    wanted = np.asarray(ImageOps.exif_transpose(picture))
    path = tiff(depth(RGB), {PHOTOMETRIC: 2, ORIENTATION: orientation})
    assert_shows(path, wanted)
    scene = open_image(path)
    assert scene.shape == wanted.shape
    for window in (np.s_[3:11, 5:20], np.s_[3:11, 20:99]):
        np.testing.assert_array_equal(scene[window], wanted[window])


@pytest.mark.parametrize(
    ("suffix", "depth"), [(".tif", np.asarray), (".tif", deep), (".png", deep), (".webp", np.asarray)]
)
def test_a_stack_of_pages_is_refused(tmp_path, suffix, depth):
    first, second = (Image.fromarray(depth(RGB[..., band])) for band in (0, 1))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second])
    with pytest.raises(DiffdetError, match="save each"):
        open_image(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("layout", [{}, {"bigtiff": "yes"}, {"bigtiff": "yes", "endianness": "big"}])
@pytest.mark.parametrize("internal", [True, False])
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_overviews_and_masks_are_no_pages_and_masks_are_followed(tmp_path, internal, layout):
    path = write_geotiff(tmp_path / "a.tif", RGB, crs=None, transform=None, **layout)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal), rasterio.open(path, "r+") as file:
        file.write_mask(OPAQUE[..., 0])
        file.build_overviews([2])
    assert (tmp_path / "a.tif.msk").exists() != internal
    assert_shows(path, RGB * OPAQUE)


def test_a_sidecars_no_data_value_is_followed(tiff):
    path = tiff(np.where(OPAQUE, GREY | 1, 200).astype(np.uint8), {})
    path.with_name("a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>200</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    assert_shows(path, (GREY | 1) * OPAQUE)


VRT = """<VRTDataset rasterXSize="40" rasterYSize="24">
<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>
<VRTRasterBand dataType="Byte" band="1" subClass="VRTRawRasterBand">
<SourceFilename>{}</SourceFilename></VRTRasterBand></VRTDataset>"""
OVERVIEW = '<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{}</MDI></Metadata></PAMDataset>'


@pytest.mark.parametrize(
    ("name", "content", "refused"),
    [
        ("a.tif.msk", VRT, True),
        ("a.tif.MSK", VRT, True),
        ("a.tif.msk", "II*\0" + VRT, True),
        ("a.tif.ovr", VRT, False),
        ("a.aux", "EHFA_HEADER_TAG" + VRT, True),
        ("a.tif.aux.xml", OVERVIEW, False),
        ("a.tif", None, True),
    ],
    ids=lambda value: str(value)[:14].replace("\0", ""),
)
def test_no_sidecar_leads_to_another_file_or_address(tmp_path, loopback, name, content, refused):
    path = write_geotiff(tmp_path / "a.tif", GREY)
    (tmp_path / "private").write_bytes(bytes(GREY.size))
    for target in (tmp_path / "private", f"/vsicurl/{loopback.address}/{tmp_path.name}"):
        if content:
            (tmp_path / name).write_text(content.format(target))
        else:
            with rasterio.open(write_geotiff(path, GREY), "r+") as file:
                file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(target))
        if refused:
            with pytest.raises(DiffdetError, match=name):
                read_image(path)
        else:
            assert_shows(path, GREY)
            assert geojson(path, Detections.none(("ship",)))["features"] == []
    assert not loopback.log.exists()


def test_the_field_files(shared):
    field = shared / "field"
    upright = read_image(field / "tiff-16-bit-orientation/orient8.tif")
    assert upright.shape == (240, 320, 3)
    assert_shows(field / "tiff-16-bit-orientation/orient16.tif", upright, 9)
    assert_shows(field / "geotiff-4-bit/nbits4.tif", upright, 16)
    fifth = read_image(field / "geotiff-fifth-band-alpha/alpha5.tif")
    opaque = fifth.any((0, 2))
    assert (~opaque).sum() == 20
    np.testing.assert_allclose(fifth[:, opaque].astype(int), upright[:, opaque], atol=9)
