"""What each episode of a group teaches."""

from collections.abc import Sequence

import numpy as np


def grpo_advantages(rewards: Sequence[float]) -> np.ndarray:
    """Each episode's total reward, standardised within its group."""
    values = np.asarray(rewards, np.float64)
    mean, deviation = (values.mean(), values.std(ddof=1)) if len(values) > 1 else (0.0, 1.0)
    return (values - mean) / (deviation + 1e-6)


def passes_filter(successes: Sequence[bool], low: float, high: float) -> bool:
    return low <= sum(successes) / len(successes) <= high
