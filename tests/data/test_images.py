import cv2
import numpy as np
import pytest
from diffdet import DiffdetError, Video
from diffdet.data import images
from diffdet.data.files import atomic_output
from diffdet.data.levels import ReadOptions
from diffdet.data.video import video_writer
from PIL import Image

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_every_8_bit_mode_becomes_rgb(tmp_path, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".jpg"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a{suffix}"
    lossless = {".jpg": {"quality": 100}, ".webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(GREY).save(path, exif=exif, **lossless)
    assert images.open_image(path).shape == (6, 4, 3)
    np.testing.assert_allclose(images.read_image(path)[..., 0], np.rot90(GREY, -1), atol=2)


@pytest.mark.parametrize("bits", [11, 12, 16])
@pytest.mark.parametrize(("suffix", "colour"), [(".png", False), (".png", True), (".tif", False), (".tif", True)])
def test_deep_images_fill_the_range_whatever_bits_they_use(tmp_path, bits, suffix, colour):
    rgb = np.random.default_rng(0).integers(0, 256, (64, 96, 3 if colour else 1))
    path = tmp_path / f"a{suffix}"
    cv2.imwrite(str(path), (rgb[..., ::-1] << bits - 8).astype(np.uint16))
    np.testing.assert_array_equal(images.read_image(path), np.broadcast_to(rgb, (64, 96, 3)))


def test_one_hot_pixel_and_missing_values_do_not_set_the_levels():
    grey = np.random.default_rng(0).integers(0, 256, (200, 200))
    floats = grey / 1000 - 7
    floats[0, :3] = 1e30, np.nan, np.inf
    rgb = images.as_rgb(floats)
    np.testing.assert_array_equal(rgb[1:, :, 0], grey[1:])
    assert rgb[0, :3, 0].tolist() == [255, 0, 0]


def test_bands_and_levels_can_be_chosen():
    cube = np.arange(5, dtype=np.uint16) * np.full((2, 2, 1), 100, np.uint16)
    assert images.as_rgb(cube, ReadOptions((5, 2, 1), (0, 510)))[0, 0].tolist() == [200, 50, 0]
    with pytest.raises(DiffdetError, match="no band 6"):
        images.as_rgb(cube, ReadOptions((6,)))


def test_transparent_pixels_are_no_data(tmp_path):
    Image.fromarray(np.uint8([[[9, 8, 7, 255], [9, 8, 7, 0]]])).save(tmp_path / "a.png")
    assert images.read_image(tmp_path / "a.png").tolist() == [[[9, 8, 7], [0, 0, 0]]]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "text", "vrt"])
def test_a_bad_file_is_refused_by_name(tmp_path, suffix, damage):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99), np.uint8)).save(path)
    contents = {"empty": b"", "truncated": path.read_bytes()[:2000], "text": b"hello", "vrt": b"<VRTDataset/>"}
    path.write_bytes(contents[damage])
    with pytest.raises(DiffdetError, match=f"a{suffix}"):
        images.read_image(path)


@pytest.mark.parametrize("name", ["PDF", "GIF", "HEIC", "video"])
def test_a_valid_file_of_another_format_is_named_and_not_called_damaged(tmp_path, name):
    path = tmp_path / "a.jpg"
    if name == "video":
        with video_writer(path, 10) as add:
            add(np.dstack([GREY] * 3))
    elif name == "HEIC":
        path.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")  # only the first box
    else:
        Image.fromarray(GREY).save(path, name)
    with pytest.raises(DiffdetError, match=f"a.jpg is a {name}") as error:
        images.read_image(path)
    assert not any(word in str(error.value) for word in ("damaged", "repair", "replace"))


def test_a_document_given_as_a_video_is_named(tmp_path):
    Image.new("1", (8, 8)).save(tmp_path / "a.mp4", "PDF")
    with pytest.raises(DiffdetError, match="it is a PDF document"):
        Video(tmp_path / "a.mp4")


def test_content_counts_and_not_the_suffix(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "船.tif", "PNG")
    np.testing.assert_array_equal(images.read_image(tmp_path / "船.tif")[..., 0], GREY)


def test_the_pixel_limit(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "a.png")
    with pytest.raises(DiffdetError, match="150,000,000 pixels"):
        images.read_image(tmp_path / "a.png")


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "new" / "file") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
