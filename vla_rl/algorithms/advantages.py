"""Rewards and advantages: per episode within its group, in the driver, and then per chunk, on the episode's rank."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vla_rl.algorithms.custom import Custom
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.config.schema import Config
from vla_rl.episode import EpisodeSpec, Outcome, Trajectory
from vla_rl.suite import Suite

_ROUNDING = 1e-9  # the rounding error when equal rewards have their mean subtracted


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


class Scorer:
    """From a group's outcomes to its rewards and advantages, by the built-in functions or a user's."""

    def __init__(self, algorithm: AlgorithmSettings, max_steps: int | None) -> None:
        self._algorithm, self._max_steps = algorithm, max_steps
        self._reward, self._advantage = Custom.of(algorithm, "reward"), Custom.of(algorithm, "advantage")

    def keeps(self, successes: list[bool], rewards: Sequence[float] = (0.0,)) -> bool:
        """A group without a success is kept if a shaped reward tells its episodes apart."""
        algorithm = self._algorithm
        if not any(successes) and rewards_differ(rewards):
            return True
        return not algorithm.filter or passes_filter(successes, algorithm.filter_low, algorithm.filter_high)

    def rewards(self, group: list[Outcome]) -> list[float]:
        if self._reward:
            episodes = [{"success": o.success, "reward": o.reward, "steps": o.steps, **self._scene(o)} for o in group]
            return [float(self._reward.numbers((), **episode)) for episode in episodes]
        peak = max(0.0, *(outcome.peak_reward for outcome in group))
        forgone = [peak * ((self._max_steps or outcome.steps) - outcome.steps) for outcome in group]
        return successes_first([o.reward for o in group], [o.success for o in group], forgone)

    def advantages(self, group: list[Outcome], rewards: list[float]) -> np.ndarray:
        name, divide = self._algorithm.advantage, self._algorithm.divide_by_deviation
        if name == "grpo":
            return grpo_advantages(rewards, divide is not False)
        if self._advantage is None:
            return rloo_advantages(rewards, bool(divide))
        advantages = self._advantage.numbers(
            (len(group),),
            rewards=np.array(rewards, np.float64),
            successes=np.array([outcome.success for outcome in group], bool),
            steps=np.array([outcome.steps for outcome in group]),
            **self._scene(group[0]),
        )
        return advantages / standard_deviation(rewards) if divide else advantages

    def has_signal(self, rewards: list[float], advantages: np.ndarray) -> bool:
        return rewards_differ(rewards) if self._advantage is None else bool(np.abs(advantages).max() > _ROUNDING)

    def _scene(self, outcome: Outcome) -> dict[str, int | None]:
        return {"max_steps": self._max_steps, "task": outcome.spec.task, "trial": outcome.spec.trial}


def try_custom_functions(config: Config, suite: Suite) -> None:
    """Calls them on synthetic groups of the kinds that the filter keeps, before any worker starts."""
    algorithm, size, horizon = config.algorithm, config.algorithm.group_size, suite.max_steps
    scorer = Scorer(algorithm, horizon)
    spec = EpisodeSpec(0, "train", suite.select_tasks(config.train.tasks)[0], 0)
    kept = [wins for wins in range(size + 1) if scorer.keeps([i < wins for i in range(size)])]
    for wins in sorted({kept[0], kept[len(kept) // 2], kept[-1]}):
        group = [Outcome(spec, True, 1.0, max(horizon - 1 - i, 1)) for i in range(wins)]
        group += [Outcome(spec, False, 0.0, horizon)] * (size - wins)
        scorer.advantages(group, scorer.rewards(group))
    # Unless the user's file has imported torch, the ranks try it as they start.
    if (loss := Custom.of(algorithm, "loss")) and "torch" in sys.modules:
        from vla_rl.algorithms.losses import try_custom_loss

        try_custom_loss(loss, algorithm, suite.platform.chunk_length, suite.platform.action_size)
