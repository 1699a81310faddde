"""Properties of the image transforms. tests/model/test_goldens.py compares them with TensorFlow's output."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vla_rl.preprocessing import Preprocessor
from vla_rl.utils import images

sides = st.integers(8, 70)


@given(sides, sides, st.integers(0, 255), st.lists(st.sampled_from(sorted(images.STEPS)), max_size=3))
def test_a_flat_grey_of_any_size_stays_that_grey(height, width, level, steps):
    prepared = Preprocessor(24, tuple(steps))(np.full((height, width, 3), level, np.uint8))
    assert prepared.dtype == np.uint8 and prepared.shape == (24, 24, 3)
    assert (prepared == level).all()


@given(sides, sides, sides)
def test_lanczos_agrees_with_pillows_in_floating_point(height, width, size):
    image = np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    expected = Image.fromarray(image[..., 1].astype(np.float32)).resize((size, size), Image.Resampling.LANCZOS)
    assert np.abs(images.lanczos_resize(image, size)[..., 1] - np.clip(expected, 0, 255)).max() < 0.51


def test_the_crop_keeps_the_central_nine_tenths_of_the_area():
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (100, 256, 3))
    margin = 255 * (1 - 0.9**0.5) / 2
    assert np.abs(images.center_crop(ramp, 224)[0, :, 0] - np.linspace(margin, 255 - margin, 224)).max() <= 1


@given(st.floats(0, images.CROP_MARGIN), st.floats(0, images.CROP_MARGIN))
def test_a_crop_starts_where_it_is_told_to(top, left):
    ramps = np.stack([*np.mgrid[:256, :256], np.zeros((256, 256))], axis=-1).astype(np.uint8)
    cropped, span = images.crop(ramps, 32, top, left), np.linspace(0, 255 * 0.9**0.5, 32)
    assert np.abs(cropped[..., 0] - (255 * top + span)[:, None]).max() <= 1
    assert np.abs(cropped[..., 1] - (255 * left + span)).max() <= 1
