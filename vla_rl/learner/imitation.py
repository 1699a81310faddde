"""Supervised optimiser steps on one rank's part of a batch. Every rank must have the same number of examples."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vla_rl.config.schema import Config
from vla_rl.demonstrations.loader import Example
from vla_rl.learner.micro_batches import MicroBatches, finish
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.train_mode import train_mode
from vla_rl.utils import activity

# These keep the examples' seeds apart from the data order's. The held-out loss has the same noise in every run.
_TRAINING, _HELD_OUT = 3, (0, 0, 4)


class Imitation:
    def __init__(self, sharded: ShardedPolicy, config: Config) -> None:
        self._sharded, self._config = sharded, config
        self.optimizer = torch.optim.AdamW(sharded.parameters, weight_decay=config.train.weight_decay, fused=True)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, config.sft.lr, config.sft.steps, cycle_momentum=config.sft.cycle_beta1
        )
        self.micro_batches = MicroBatches(sharded, config.train.micro_batch_chunks)

    def __call__(self, step: int, examples: Sequence[Example]) -> float | None:
        """The learning rate follows from `step` alone. Returns the loss, or None if the step was skipped."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns if the schedule advances first, as it does on resuming
            while self._schedule.last_epoch < step:
                self._schedule.step()
        parts = self.micro_batches.split(len(examples))
        seed = (self._config.seed, step, _TRAINING)
        with train_mode(self._sharded, self._config.seed, step):
            own = finish(self.micro_batches.backward(parts, functools.partial(self._loss, examples, seed)))
        [loss] = self._sharded.reduce(own[None])
        return None if self._sharded.step(self.optimizer, loss, self._config.train.max_grad_norm) is None else loss

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        self._sharded.gather()
        total = 0.0
        for rows in self.micro_batches.split(len(examples)):
            activity.beat()
            total += self._loss(examples, _HELD_OUT, rows)[0].item()
        return self._sharded.reduce([total])[0]

    def _loss(self, examples: Sequence[Example], seed: tuple[int, ...], rows: slice) -> tuple[Tensor, Tensor]:
        """These examples' part of the mean over all ranks."""
        observations, actions = zip(*examples[rows], strict=True)
        first = dist.get_rank() * len(examples)  # so an example's generator does not depend on the number of ranks
        rngs = [np.random.default_rng([*seed, first + row]) for row in range(len(examples))[rows]]
        smoothing = self._config.sft.label_smoothing
        losses = self._sharded.policy.imitation_loss(observations, np.stack(actions), rngs, smoothing)
        loss = losses.sum() / (len(examples) * dist.get_world_size())
        return loss, loss.detach()
