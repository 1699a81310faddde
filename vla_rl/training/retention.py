"""How many checkpoints a run keeps, and the disk that they take."""

import math
from typing import NamedTuple

DEFAULT_BUDGET = 256_000_000_000  # bytes. A user's quota cannot be read, so the disk's free room is no safe limit


class CheckpointBytes(NamedTuple):
    weights: int
    optimizer: int  # only the latest checkpoint keeps this

    def peak(self, kept: int) -> int:
        """While one more is written, since older ones go only after that."""
        return (kept + 1) * self.weights + 2 * self.optimizer

    def default_keep(self, free: float = math.inf) -> int:
        """As many as fit. It does not depend on the run's length, since a run can be extended."""
        return max(int((min(free, DEFAULT_BUDGET) - self.peak(0)) // self.weights), 1)


def count_saves(every: int, steps: int) -> int:
    return math.ceil(steps / every) if every else 1
