"""What each episode of a group teaches."""

import math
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


def successes_first(returns: Sequence[float], successes: Sequence[bool], forgone: Sequence[float]) -> list[float]:
    """A group's rewards, such that every success is above every failure. Rewards of 0 and 1 stay as they are.

    An episode that ends at its success misses the dense reward of the remaining steps. That is `forgone`, and a
    success gets it back: otherwise it would pay to succeed late.
    """
    won = np.asarray(successes, bool)
    rewards = np.asarray(returns, np.float64) + won * np.asarray(forgone)
    if won.any() and not won.all() and (shortfall := rewards[~won].max() - rewards[won].min()) >= 0:
        rewards[won] += shortfall + max(np.ptp(rewards), 1.0)
    return rewards.tolist()


def rewards_differ(rewards: Sequence[float]) -> bool:
    """By more than rounding."""
    return not math.isclose(min(rewards), max(rewards), rel_tol=1e-9)


def passes_filter(successes: Sequence[bool], low: float, high: float) -> bool:
    return low <= sum(successes) / len(successes) <= high
