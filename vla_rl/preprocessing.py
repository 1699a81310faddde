"""From a camera frame to the image that a policy reads. It runs in env actors and loaders, so it imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vla_rl.utils import images


@dataclass(frozen=True)
class Preprocessor:
    """A checkpoint chooses it. It is pickled, so a subclass must be in a module that other processes can import."""

    size: int
    steps: tuple[str, ...] = ()  # image transforms, by their names in `images.STEPS`

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """uint8 [size, size, 3]."""
        for step in self.steps:
            frame = images.STEPS[step](frame, self.size)
        return self.resize(frame)

    def stack(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """The images of one observation, for acting. A policy that resizes on its device may keep the frames' size."""
        return np.stack([self(frame) for frame in frames])

    def resize(self, image: np.ndarray) -> np.ndarray:
        """The last transform. By default it stretches the image to a square."""
        return images.bicubic_resize(image, self.size)

    def without(self, *steps: str) -> Self:
        """For frames that have had these transforms already."""
        return replace(self, steps=tuple(step for step in self.steps if step not in steps))
