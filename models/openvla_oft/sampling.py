"""Sampling chunks, so that a row's sample does not depend on its batch."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP

from vla_rl.utils.copies import to_device


def merged_config(config: GenerationConfig | None, options: dict[str, Any]) -> GenerationConfig:
    config = config or GenerationConfig()
    if options:
        config = copy.deepcopy(config)
        if unused := config.update(**options):
            raise TypeError(f"generate() got unknown arguments: {', '.join(unused)}")
    return config


def warpers(config: GenerationConfig) -> list[Any]:
    """Only those that the config asks for: Hugging Face's default of the top 50 would bias the samples."""
    if not config.do_sample:
        return []
    wanted = ((Temperature, config.temperature), (TopK, config.top_k), (TopP, config.top_p))
    return [warper(value) for warper, value in wanted if value]


def gumbel_noise(scores: Tensor, rngs: Sequence[np.random.Generator] | None) -> Tensor:
    """Rounding in the logits flips far fewer Gumbel-max samples than inverse-CDF ones."""
    if rngs is None:
        uniform = torch.rand_like(scores)
    else:
        rows = np.empty(tuple(scores.shape), np.float32)
        for rng, row in zip(rngs, rows, strict=True):
            rng.random(dtype=np.float32, out=row)
        uniform = to_device(rows, scores.device)
    return uniform.clamp_min_(1e-20).log_().neg_().log_().neg_()


def quantile_bins(scores: Tensor, normals: Tensor) -> Tensor:
    """The bin at each normal's quantile, which is an unbiased sample of softmax(scores)."""
    below = scores.softmax(-1).cumsum(-1)
    level = torch.special.ndtr(normals).clamp_min(1e-7)[..., None] * below[..., -1:]  # the sum is not quite 1
    return (below < level).sum(-1)
