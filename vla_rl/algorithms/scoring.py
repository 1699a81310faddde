"""From a group's outcomes to its rewards and advantages, by the built-in functions or a user's."""

import sys
from collections.abc import Sequence

import numpy as np

from vla_rl.algorithms.advantages import (
    grpo_advantages,
    passes_filter,
    rewards_differ,
    rloo_advantages,
    standard_deviation,
    successes_first,
)
from vla_rl.algorithms.custom import Custom
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.config.schema import Config
from vla_rl.episode import EpisodeSpec, Outcome
from vla_rl.suite import Suite

_ROUNDING = 1e-9  # the rounding error when equal rewards have their mean subtracted


class Scorer:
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
