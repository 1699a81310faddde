"""Flow-SDE (piRL, arXiv 2510.25889): one denoising step is Gaussian, which gives a chunk a probability.

Time runs from 1, which is noise, to 0. `step` is [batch], and counts the `steps` denoising steps from 0.
"""

import math

import torch
from torch import Tensor
from torch.distributions import Normal


def time_of(step: Tensor, steps: int) -> Tensor:
    return 1 - step.float() / steps


def transition(x: Tensor, velocity: Tensor, step: Tensor, steps: int, noise_level: float) -> Normal:
    """The distribution of the next `x`. Its drift makes up for the noise, so the flow's marginals stay the same."""
    t = time_of(step, steps)[:, None, None]
    variance = noise_level**2 * t / torch.clamp(1 - t, min=1 / steps)  # the first step would divide by zero
    mean = x - (velocity + variance / (2 * t) * (x + (1 - t) * velocity)) / steps
    return Normal(mean, variance.sqrt() / math.sqrt(steps), validate_args=False)
