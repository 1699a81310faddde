"""The terms of the loss, and their averaging."""

import torch
from torch import Tensor

from vla_rl.algorithms.custom import Custom
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.errors import InputError


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss for each log-probability of [chunks, ...], and where the clip holds. `advantages` is [chunks]."""
    gain = advantages.view(-1, *[1] * (logprobs.ndim - 1))
    ratio = (logprobs - old_logprobs).exp()
    free, clipped = -gain * ratio, -gain * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(free, clipped), clipped > free


def weighted_sum(values: Tensor, steps: Tensor, step_weights: Tensor) -> Tensor:
    """Averages [chunks, chunk_length, ...] within each action, and sums the first `steps` actions of each chunk."""
    per_action = values.float().reshape(*values.shape[:2], -1).mean(-1)
    played = torch.arange(values.shape[1], device=values.device) < steps[:, None]
    return (per_action * played * step_weights[:, None]).sum()


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    """Of KL(policy || reference), from each sampled token."""
    gap = logprobs - reference_logprobs
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    # verl's bounds. Without them, one token that the policy has all but given up would swamp the gradient.
    gap = gap.clamp(-20, 20)
    return (torch.expm1(-gap) + gap).clamp(max=10)


def action_weight(average: str, steps: int, episodes: float, all_steps: float, horizon: int) -> float:
    """The share in the loss of each action of an episode of `steps`, among `episodes` with `all_steps` together."""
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
    """A user's loss sees [chunks, tokens] throughout, whatever the policy's shape. The copies are its to change."""
    played = torch.arange(logprobs.shape[1], device=logprobs.device) < steps[:, None]
    tokens = logprobs[0].numel()
    return custom.losses(
        logprobs=logprobs.flatten(1).clone(),
        old_logprobs=old_logprobs.flatten(1).clone(),
        entropy=entropy.flatten(1).clone(),
        advantages=advantages[:, None].repeat(1, tokens),
        mask=played.repeat_interleave(tokens // logprobs.shape[1], dim=1),
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
    ).reshape(logprobs.shape)


def try_custom_loss(custom: Custom, algorithm: AlgorithmSettings, chunk_length: int, action_size: int) -> None:
    """On made-up chunks, so that a mistake does not wait for the first rollout to end."""
    old = torch.linspace(-3, -0.5, 3 * chunk_length * action_size).view(3, chunk_length, action_size)
    logprobs = (old + torch.tensor([0.0, 0.4, -0.4]).view(3, 1, 1)).requires_grad_()
    advantages, steps = torch.tensor([0.0, 1.0, -1.0]), torch.tensor([chunk_length, chunk_length, 1])
    if not custom_loss(custom, logprobs, old, -logprobs, advantages, steps, algorithm).isfinite().all():
        raise not_finite(custom)


def not_finite(custom: Custom) -> InputError:
    return custom.error("returned NaN or infinity for finite log-probabilities. It must be finite outside mask too.")
