"""Fitting a frame into the model's square, as each original does. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vla_rl.preprocessing import Preprocessor


@dataclass(frozen=True)
class Letterbox(Preprocessor):
    """openpi's: Pillow's bilinear resize until the longer side fits, centred on black."""

    is_centered: bool = True  # otherwise the padding is on the left and at the top

    def placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The height, width, top and left of the resized frame."""
        ratio = max(height, width) / self.size
        height, width = max(int(height / ratio), 1), max(int(width / ratio), 1)
        sides = 2 if self.is_centered else 1
        return height, width, (self.size - height) // sides, (self.size - width) // sides

    def resize(self, image: np.ndarray) -> np.ndarray:
        height, width, top, left = self.placement(*image.shape[:2])
        square = np.zeros((self.size, self.size, 3), np.uint8)
        is_sized = image.shape[:2] == (height, width)
        square[top : top + height, left : left + width] = image if is_sized else self._scale(image, height, width)
        return square

    def _scale(self, image: np.ndarray, height: int, width: int) -> np.ndarray:
        return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class FloatLetterbox(Letterbox):
    """LeRobot's: a bilinear resize in floats, without antialiasing.

    uint8 cannot hold its result, so an observation keeps its frames as they are, and the policy resizes them. Where
    one size is needed (in `sft`, and for cameras of different sizes), they are resized here and rounded.
    """

    def stack(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(frames) if len({frame.shape for frame in frames}) == 1 else super().stack(frames)

    def _scale(self, image: np.ndarray, height: int, width: int) -> np.ndarray:
        columns = _interpolate_rows(image.swapaxes(0, 1), width)
        return np.rint(_interpolate_rows(columns.swapaxes(0, 1), height))


def _interpolate_rows(image: np.ndarray, rows: int) -> np.ndarray:
    centers = ((np.arange(rows) + 0.5) * len(image) / rows - 0.5).clip(0, len(image) - 1)
    above = centers.astype(int)
    weight = (centers - above).astype(np.float32)[:, None, None]
    return image[above] * (1 - weight) + image[np.minimum(above + 1, len(image) - 1)] * weight
