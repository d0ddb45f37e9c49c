"""The resize kernel's source against the libraries that it follows."""

import numpy as np
from diffdet.data.images import resize
from diffdet.geometry.resize import Resize
from hypothesis import given
from hypothesis import strategies as st
from simulated import resize as through_kernel


@given(st.integers(1, 300), st.integers(1, 300), st.integers(8, 300), st.booleans(), st.booleans())
def test_equals_opencv_and_pillow(height, width, size, antialias, square):
    image = np.random.default_rng(size).integers(0, 256, (height, width, 3), np.uint8)
    rule = Resize(size, size, antialias=antialias, square=square)
    np.testing.assert_array_equal(through_kernel(image, rule), resize(image, rule))


def test_pitch_alpha_and_channel_order():
    bgra = np.random.default_rng(0).integers(0, 256, (40, 64, 4), np.uint8)[:, :50]
    wanted = through_kernel(np.ascontiguousarray(bgra[..., 2::-1]), Resize(77, 77))
    np.testing.assert_array_equal(through_kernel(bgra, Resize(77, 77), bgr=True), wanted)
