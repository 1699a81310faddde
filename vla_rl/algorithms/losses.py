"""The terms of the loss, and their averaging."""

import torch
from torch import Tensor

from vla_rl.algorithms.custom import Custom
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.errors import InputError


def log_ratios(logprobs: Tensor, old_logprobs: Tensor, steps: Tensor, per: str) -> Tensor:
    """For each number of [chunks, chunk_length, ...], the log-ratio of that number, of its action or of its chunk.

    A sum leaves out the actions that were not executed: all but the first `steps` of each chunk.
    """
    difference = logprobs - old_logprobs
    if per == "number":
        return difference
    by_action = difference.reshape(*difference.shape[:2], -1).where(_executed(difference, steps)[..., None], 0)
    # The bound is verl's. A sum over hundreds of numbers could otherwise overflow when it is exponentiated.
    sums = by_action.sum(2 if per == "action" else (1, 2), keepdim=True).clamp(max=20)
    return sums.expand_as(by_action).reshape(difference.shape)


def clipped_loss(log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """PPO's loss for each log-ratio of [chunks, ...], and where it is clipped. `advantages` is [chunks]."""
    advantage, ratio = advantages.view(-1, *[1] * (log_ratio.ndim - 1)), log_ratio.exp()
    unclipped, clipped = -advantage * ratio, -advantage * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def weighted_sum(values: Tensor, steps: Tensor, step_weights: Tensor) -> Tensor:
    """Averages [chunks, chunk_length, ...] within each action, and sums the first `steps` actions of each chunk."""
    per_action = values.float().reshape(*values.shape[:2], -1).mean(-1)
    return (per_action * _executed(values, steps) * step_weights[:, None]).sum()


def _executed(values: Tensor, steps: Tensor) -> Tensor:
    """A mask, [chunks, chunk_length]."""
    return torch.arange(values.shape[1], device=values.device) < steps[:, None]


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    """Of KL(policy || reference), from each sampled token."""
    gap = logprobs - reference_logprobs
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    # verl's bounds. Without them, one token whose probability has fallen to almost 0 would dominate the gradient.
    gap = gap.clamp(-20, 20)
    return (torch.expm1(-gap) + gap).clamp(max=10)


def action_weight(average: str, steps: int, episodes: float, all_steps: float, horizon: int) -> float:
    """The weight of each of an episode's `steps` actions, in a minibatch of `episodes` with `all_steps` actions."""
    if average == "episode":
        return 1 / (steps * episodes)
    if average == "token":
        return 1 / all_steps
    return 1 / (horizon * episodes)


def custom_loss(
    custom: Custom,
    logprobs: Tensor,
    old_logprobs: Tensor,
    entropy: Tensor,
    advantages: Tensor,
    steps: Tensor,
    algorithm: AlgorithmSettings,
) -> Tensor:
    """A user's loss gets [chunks, tokens] tensors, whatever the policy's shape. They are copies that it may change."""
    tokens = logprobs[0].numel()
    return custom.losses(
        logprobs=logprobs.flatten(1).clone(),
        old_logprobs=old_logprobs.flatten(1).clone(),
        entropy=entropy.flatten(1).clone(),
        advantages=advantages[:, None].repeat(1, tokens),
        mask=_executed(logprobs, steps).repeat_interleave(tokens // logprobs.shape[1], dim=1),
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
    ).reshape(logprobs.shape)


def try_custom_loss(custom: Custom, algorithm: AlgorithmSettings, chunk_length: int, action_size: int) -> None:
    """Calls it on synthetic chunks, so that a mistake shows before the first rollout."""
    old = torch.linspace(-3, -0.5, 3 * chunk_length * action_size).view(3, chunk_length, action_size)
    logprobs = (old + torch.tensor([0.0, 0.4, -0.4]).view(3, 1, 1)).requires_grad_()
    advantages, steps = torch.tensor([0.0, 1.0, -1.0]), torch.tensor([chunk_length, chunk_length, 1])
    if not custom_loss(custom, logprobs, old, -logprobs, advantages, steps, algorithm).isfinite().all():
        raise not_finite(custom)


def not_finite(custom: Custom) -> InputError:
    return custom.error("returned NaN or infinity for finite log-probabilities. It must be finite outside mask too.")
