"""From a camera frame to the image that a policy reads.

OpenVLA was trained on images that went through TensorFlow, and small differences cost success. These
transforms follow TensorFlow's arithmetic in numpy, so that env actors need neither it nor torch.
"""

import functools
import io
from collections.abc import Callable

import numpy as np
import simplejpeg
from PIL import Image

_F32 = np.float32
_CROP_SIDE = np.sqrt(_F32(0.9))
CROP_MARGIN = float(1 - _CROP_SIDE)


def jpeg_round_trip(image: np.ndarray) -> np.ndarray:
    """The compression loss of images in a data set. TensorFlow decodes with the fast DCT; Pillow cannot."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=95, subsampling="4:2:0")
    return simplejpeg.decode_jpeg(encoded.getvalue(), fastdct=True, fastupsample=False)


def lanczos_resize(image: np.ndarray, size: int) -> np.ndarray:
    """`tf.image.resize(method="lanczos3", antialias=True)`, rounded once at the end."""
    pixels = _transposed(_resample_rows(image.astype(_F32), size))
    pixels = _resample_rows(pixels, size)
    return _transposed(np.rint(pixels, out=pixels).clip(0, 255, out=pixels).astype(np.uint8))


def _resample_rows(pixels: np.ndarray, size: int) -> np.ndarray:
    """The order of the sum is TensorFlow's. It is done in place, since new memory costs more than the arithmetic."""
    total = np.zeros((size, *pixels.shape[1:]), _F32)
    term = np.empty_like(total)
    for source, weight in zip(*_lanczos_taps(len(pixels), size), strict=True):
        if weight.any():
            pixels.take(source, axis=0, out=term, mode="clip")
            term *= weight[:, None, None]
            total += term
    return total


def _transposed(pixels: np.ndarray) -> np.ndarray:
    """Rows and columns swapped. A channel at a time is several times faster than all at once."""
    swapped = np.empty((pixels.shape[1], len(pixels), pixels.shape[2]), pixels.dtype)
    for channel in range(pixels.shape[2]):
        swapped[..., channel] = pixels[..., channel].T
    return swapped


@functools.lru_cache(maxsize=16)  # a server's clients choose the sizes
def _lanczos_taps(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Source indices and weights, each [taps, size]."""
    step = _F32(1) / (_F32(size) / _F32(length))
    stretch = max(step, _F32(1))
    centres = (np.arange(size, dtype=_F32) + _F32(0.5)) * step
    first = np.ceil(centres - 3 * stretch - _F32(0.5)).astype(int)
    sources = first + np.arange(2 * int(np.ceil(3 * stretch)) + 1)[:, None]
    distance = np.abs(sources.astype(_F32) + _F32(0.5) - centres) * (_F32(1) / stretch)
    pi, x = _F32(np.pi), np.maximum(distance, _F32(1e-3))
    wave, window = (np.sin(angle, dtype=np.float64).astype(_F32) for angle in (pi * x, pi * x / 3))
    kernel = np.where(distance <= 1e-3, _F32(1), 3 * wave * window / (pi * pi * x * x))
    weights = kernel * ((distance <= 3) & (sources >= 0) & (sources < length))
    return sources.clip(0, length - 1), weights * (_F32(1) / weights.sum(axis=0))


def center_crop(image: np.ndarray, size: int) -> np.ndarray:
    return crop(image, size, CROP_MARGIN / 2, CROP_MARGIN / 2)


def crop(image: np.ndarray, size: int, top: float, left: float) -> np.ndarray:
    """`tf.image.crop_and_resize` of 90% of the area. `top` and `left` are fractions of a side, 0 to `CROP_MARGIN`."""
    pixels = _transposed(image).astype(_F32)
    pixels *= _F32(1 / 255)
    pixels = _crop_rows(_transposed(_crop_rows(pixels, size, _F32(left))), size, _F32(top))
    pixels.clip(0, 1, out=pixels)
    pixels *= _F32(255.5)
    return pixels.astype(np.uint8)


def _crop_rows(pixels: np.ndarray, size: int, start: np.float32) -> np.ndarray:
    last = _F32(len(pixels) - 1)
    at = start * last + np.arange(size, dtype=_F32) * ((start + _CROP_SIDE - start) * last / _F32(size - 1))
    low, rows = (pixels.take(side(at).astype(int), axis=0, mode="clip") for side in (np.floor, np.ceil))
    rows -= low
    rows *= (at - np.floor(at))[:, None, None]
    rows += low
    return rows


def bicubic_resize(image: np.ndarray, size: int) -> np.ndarray:
    if image.shape[:2] == (size, size):
        return image
    return np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC))


STEPS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "bicubic_256": lambda image, _: bicubic_resize(image, 256),
    "jpeg": lambda image, _: jpeg_round_trip(image),
    "lanczos": lanczos_resize,
    "center_crop": center_crop,
}
