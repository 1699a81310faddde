"""The `algorithm.*` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from vla_rl.config import plugins, roles
from vla_rl.config.validation import Settings

Share = Annotated[float, Field(ge=0, le=1)]


def _file_or(*built_in: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in built_in and not plugins.in_file(name):
            raise ValueError(f"Input should be {' or '.join([*built_in, 'file.py:name'])}")
        return plugins.absolute(name)

    return AfterValidator(check)


class AlgorithmSettings(Settings):
    group_size: roles.RL[Annotated[int, Field(ge=2, le=1024)]] = 8
    """Episodes a group. A group shares one scene."""
    filter: roles.RL[bool] = True
    """Replace groups whose success rate is outside the bounds. Failures whose rewards differ are always kept."""
    filter_low: roles.RL[Share] = 0.1
    """Lowest success rate of a kept group, 0 to 1."""
    filter_high: roles.RL[Share] = 0.9
    """Highest success rate of a kept group, 0 to 1."""
    cutoff: roles.RL[Annotated[float, Field(ge=1, le=1000)] | None] = None
    """End a training episode, as a failure, at this multiple of the median length of its task's latest successes."""
    first_cutoff: roles.RL[PositiveInt | None] = None
    """With algorithm.cutoff, the cutoff in actions while a task has yet to show its length. Default: none."""
    clip_low: roles.RL[Share] = 0.2
    """The probability ratio of a token is clipped at 1 minus this."""
    clip_high: roles.RL[NonNegativeFloat] = 0.28
    """The probability ratio of a token is clipped at 1 plus this."""
    old_logprobs: roles.RL[Literal["rollout", "recompute"]] = "rollout"
    """In bf16, the ratio's denominator after the first minibatch: the rollout's own, or from an extra forward pass."""
    reward: roles.RL[Annotated[str, _file_or()] | None] = None
    """Your own reward of an episode, as file.py:name. Default: the env's return, with successes ranked first."""
    advantage: roles.RL[Annotated[str, _file_or("grpo", "rloo")]] = "grpo"
    """grpo (reward less the group's mean), rloo (less the mean of the others), or your own as file.py:name."""
    divide_by_deviation: roles.RL[bool | None] = None
    """Divide advantages by the deviation of their group's rewards. Default: true for grpo, else false."""
    loss: roles.RL[Annotated[str, _file_or("ppo")]] = "ppo"
    """The loss of each token: ppo (the clipped ratio), or your own as file.py:name."""
    loss_average: roles.RL[Literal["episode", "token", "constant"]] = "episode"
    """episode (each weighs the same), token (each token does), or constant (an episode's sum over the horizon)."""
    kl_coef: roles.RL[NonNegativeFloat] = 0.0
    """Weight in the loss of the KL to the run's first checkpoint. Without LoRA, above 0 loads a second model."""
    kl_estimator: roles.RL[Literal["k1", "k2", "k3"]] = "k3"
    """k1, k2 or k3: how that KL is estimated from the sampled tokens."""
    entropy_coef: roles.RL[NonNegativeFloat] = 0.0
    """Weight in the loss of a bonus for entropy."""
    passes: roles.RL[Annotated[int, Field(ge=1, le=1000)]] = 1
    """Passes of the optimiser over each step's batch."""

    @model_validator(mode="after")
    def _some_group_can_pass(self) -> "AlgorithmSettings":
        rates = (successes / self.group_size for successes in range(self.group_size + 1))
        if self.filter and not any(self.filter_low <= rate <= self.filter_high for rate in rates):
            raise ValueError(
                f"No group of {self.group_size} has a success rate from algorithm.filter_low={self.filter_low} "
                f"to algorithm.filter_high={self.filter_high}. Widen the bounds."
            )
        return self
