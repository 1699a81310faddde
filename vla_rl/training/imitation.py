"""Supervised steps on one rank's demonstrations."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from vla_rl.config.schema import Config
from vla_rl.errors import RunError
from vla_rl.platforms import Observation
from vla_rl.training.sharding import ShardedPolicy

Example = tuple[Observation, np.ndarray]


class Imitation:
    def __init__(self, sharded: ShardedPolicy, config: Config) -> None:
        self._sharded, self._config = sharded, config
        self._examples: Sequence[Example] = ()
        self.optimizer = torch.optim.AdamW(sharded.parameters, weight_decay=config.train.weight_decay, fused=True)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, config.sft.lr, config.sft.steps)

    def learn_from(self, examples: Sequence[Example]) -> None:
        if not examples:
            raise RunError("The expert succeeded in none of a rank's episodes. Raise sft.episodes or env.max_steps.")
        self._examples = examples

    def __call__(self, step: int) -> float | None:
        """The batch and the rate follow from `step` alone. Returns the loss, or None if the step was skipped."""
        sft, size, world = self._config.sft, self._config.train.micro_batch_chunks, dist.get_world_size()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a schedule that moves before its optimiser has, as on resuming
            while self._schedule.last_epoch < step:
                self._schedule.step()
        share = -(-sft.batch_chunks // world)
        rng = np.random.default_rng([self._config.seed, dist.get_rank(), step])
        drawn = [self._examples[i] for i in rng.integers(len(self._examples), size=share)]
        self._sharded.reshard()
        total = 0.0
        for start in range(0, share, size):
            observations, actions = zip(*drawn[start : start + size], strict=True)
            loss = self._sharded.policy.imitation_loss(observations, np.stack(actions), sft.label_smoothing)
            (loss.sum() / share).backward()
            total += loss.sum().item() / share
        [mean] = self._sharded.reduce([total / world])
        return None if self._sharded.step(self.optimizer, mean, self._config.train.max_grad_norm) is None else mean
