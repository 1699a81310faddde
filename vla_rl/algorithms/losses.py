"""The policy loss."""

import torch
from torch import Tensor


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
