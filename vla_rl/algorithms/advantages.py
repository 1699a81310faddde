"""What each episode of a group teaches."""

from collections.abc import Sequence

import numpy as np


def grpo_advantages(rewards: Sequence[float], divide: bool = True) -> np.ndarray:
    """Each episode's total reward, less its group's mean."""
    values = np.asarray(rewards, np.float64)
    centred = values - (values.mean() if len(values) > 1 else 0.0)
    return centred / deviation(rewards) if divide else centred


def rloo_advantages(rewards: Sequence[float], divide: bool = False) -> np.ndarray:
    """Each episode's total reward, less the mean of the others in its group."""
    return grpo_advantages(rewards, divide) * len(rewards) / max(len(rewards) - 1, 1)


def deviation(rewards: Sequence[float]) -> float:
    """Never zero."""
    return (float(np.std(rewards, ddof=1)) if len(rewards) > 1 else 1.0) + 1e-6


def passes_filter(successes: Sequence[bool], low: float, high: float) -> bool:
    return low <= sum(successes) / len(successes) <= high
