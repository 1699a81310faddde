"""OpenVLA's image augmentation: a random crop of 90% of the area, then colour jitter."""

import numpy as np

from vla_rl.preprocessing import Preprocessor
from vla_rl.utils import images


def prepare_augmented(image: np.ndarray, preprocessor: Preprocessor, rng: np.random.Generator) -> np.ndarray:
    """Preprocesses a frame for training. It is cropped only if the policy gets centre crops at test time."""
    size = preprocessor.size
    for step in preprocessor.steps:
        if step == "center_crop":
            image = images.crop(image, size, *rng.uniform(0, images.CROP_MARGIN, 2))
        else:
            image = images.STEPS[step](image, size)
    brightness, hue = rng.uniform(-0.2, 0.2), rng.uniform(-0.05, 0.05)
    contrast, saturation = rng.uniform(0.8, 1.2, 2).tolist()
    return recolour(preprocessor.resize(image), brightness, contrast, saturation, hue)


def recolour(image: np.ndarray, brightness: float, contrast: float, saturation: float, hue: float) -> np.ndarray:
    """Equals `tf.image.adjust_*` in this order, clipping in between. `hue` is a fraction of the colour circle."""
    planes = (np.ascontiguousarray(image.transpose(2, 0, 1), np.float32) / 255 + brightness).clip(0, 1)
    means = planes.mean((1, 2), keepdims=True)
    red, green, blue = planes = ((planes - means) * contrast + means).clip(0, 1)

    value = planes.max(0)
    chroma = value - planes.min(0)
    spread = np.maximum(chroma, 1e-12)
    others = np.where(green == value, 2 + (blue - red) / spread, 4 + (red - green) / spread)
    sixths = np.where(red == value, (green - blue) / spread, others) + 6 * hue
    around = sixths + np.array([5, 3, 1], np.float32)[:, None, None]
    around -= 6 * np.floor(around / 6)
    planes = value - np.minimum(chroma * saturation, value) * np.minimum(around, 4 - around).clip(0, 1)
    return np.ascontiguousarray(np.rint(planes * 255).transpose(1, 2, 0), np.uint8)
