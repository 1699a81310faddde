"""How a policy chooses its actions. It imports no torch."""

import math
from typing import NamedTuple

import numpy as np


class Sampling(NamedTuple):
    greedy: bool = False  # no exploration: the most likely chunk, or what the policy has in its place
    temperature: float = 1.0  # divides the log-probabilities
    noise_correlation: float = 0.0  # of the exploration noise between the actions of one chunk, from 0 to 1

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Standard normal exploration noise, [chunk_length, ...], or zeros if greedy. It ignores the temperature."""
        if self.greedy:
            return np.zeros(shape, np.float32)
        if not self.noise_correlation:
            return rng.standard_normal(shape, np.float32)
        shared, own = np.split(rng.standard_normal((shape[0] + 1, *shape[1:]), np.float32), [1])
        return math.sqrt(self.noise_correlation) * shared + math.sqrt(1 - self.noise_correlation) * own


GREEDY = Sampling(greedy=True)
