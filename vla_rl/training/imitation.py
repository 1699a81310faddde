"""Supervised steps on one rank's share of a batch. Every rank must have as many examples."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from vla_rl.config.schema import Config
from vla_rl.demonstrations.loader import Example
from vla_rl.runtime import activity
from vla_rl.training.sharding import ShardedPolicy


class Imitation:
    def __init__(self, sharded: ShardedPolicy, config: Config) -> None:
        self._sharded, self._config = sharded, config
        self.optimizer = torch.optim.AdamW(sharded.parameters, weight_decay=config.train.weight_decay, fused=True)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, config.sft.lr, config.sft.steps)

    def __call__(self, step: int, examples: Sequence[Example]) -> float | None:
        """The rate follows from `step` alone. Returns the loss, or None if the step was skipped."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a schedule that moves before its optimiser has, as on resuming
            while self._schedule.last_epoch < step:
                self._schedule.step()
        loss = self._passes(examples)
        return None if self._sharded.step(self.optimizer, loss, self._config.train.max_grad_norm) is None else loss

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        return self._passes(examples)

    def _passes(self, examples: Sequence[Example]) -> float:
        """The mean loss over all ranks, and its gradient if gradients are on."""
        policy, size, total = self._sharded.policy, self._config.train.micro_batch_chunks, 0.0
        self._sharded.reshard()
        for start in range(0, len(examples), size):
            activity.beat()
            observations, actions = zip(*examples[start : start + size], strict=True)
            losses = policy.imitation_loss(observations, np.stack(actions), self._config.sft.label_smoothing)
            loss = losses.sum() / len(examples)
            if torch.is_grad_enabled():
                loss.backward()
            total += loss.item()
        return self._sharded.reduce([total / dist.get_world_size()])[0]
