import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data import images
from diffdet.data.files import staged
from PIL import Image

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_every_8_bit_mode_becomes_rgb(tmp_path, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), np.dstack([GREY] * 3))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png")[..., 0], np.rot90(GREY, -1))


def test_deep_images_are_refused_not_clipped(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 200).save(tmp_path / "a.png")
    with pytest.raises(DiffdetError, match="more than 8 bits"):
        images.read_image(tmp_path / "a.png")


def test_the_pixel_limit(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "a.png")
    with pytest.raises(DiffdetError, match="150,000,000 pixels"):
        images.read_image(tmp_path / "a.png")


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "new" / "file") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
