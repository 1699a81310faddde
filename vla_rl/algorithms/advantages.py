"""Advantages: per episode from its group's rewards, in the driver, and then per chunk, on the episode's rank."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vla_rl.episode import Trajectory


class Estimates(NamedTuple):
    """One number for each chunk of a trajectory."""

    advantages: np.ndarray
    returns: np.ndarray  # a critic's targets


Estimator = Callable[[Trajectory, float], Estimates]  # given the episode's advantage within its group


def broadcast(trajectory: Trajectory, advantage: float) -> Estimates:
    """GRPO's estimator. Every chunk gets the episode's advantage, and the undiscounted reward from that chunk on."""
    rewards = np.array([chunk.reward for chunk in trajectory.chunks], np.float64)
    return Estimates(np.full(len(rewards), advantage), rewards[::-1].cumsum()[::-1])


def grpo_advantages(rewards: Sequence[float], divide: bool = True) -> np.ndarray:
    """Each episode's total reward minus its group's mean."""
    values = np.asarray(rewards, np.float64)
    centred = values - (values.mean() if len(values) > 1 else 0.0)
    return centred / standard_deviation(rewards) if divide else centred


def rloo_advantages(rewards: Sequence[float], divide: bool = False) -> np.ndarray:
    """Each episode's total reward minus the mean of the others in its group."""
    return grpo_advantages(rewards, divide) * len(rewards) / max(len(rewards) - 1, 1)


def standard_deviation(rewards: Sequence[float]) -> float:
    """Never zero."""
    return (float(np.std(rewards, ddof=1)) if len(rewards) > 1 else 1.0) + 1e-6


def successes_first(returns: Sequence[float], successes: Sequence[bool], forgone: Sequence[float]) -> list[float]:
    """A group's rewards, such that every success is above every failure. Rewards of 0 and 1 stay as they are.

    An episode that ends at its success misses the dense reward of the remaining env steps. That is `forgone`, and it
    is added to a success. Otherwise the policy would be rewarded for succeeding late.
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
