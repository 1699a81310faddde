"""Supervised steps on one rank's demonstrations."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from vla_rl.config.schema import Config
from vla_rl.errors import RunError
from vla_rl.platforms import Observation
from vla_rl.training.sharding import ShardedPolicy


class Imitation:
    def __init__(
        self, sharded: ShardedPolicy, config: Config, examples: Sequence[tuple[Observation, np.ndarray]]
    ) -> None:
        if not examples:
            raise RunError("The expert succeeded in none of a rank's episodes. Raise sft.episodes or env.max_steps.")
        self._sharded, self._config, self._examples = sharded, config, examples
        self._rng = np.random.default_rng([config.seed, dist.get_rank()])
        self._optimizer = torch.optim.AdamW(sharded.parameters, weight_decay=config.train.weight_decay, fused=True)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(self._optimizer, config.sft.lr, config.sft.steps)

    def __call__(self, steps: int) -> float:
        """Returns the mean loss."""
        sft, size = self._config.sft, self._config.train.micro_batch_chunks
        share = -(-sft.batch_chunks // dist.get_world_size())
        self._sharded.reshard()
        total = 0.0
        for _ in range(steps):
            drawn = [self._examples[i] for i in self._rng.integers(len(self._examples), size=share)]
            for start in range(0, share, size):
                observations, actions = zip(*drawn[start : start + size], strict=True)
                loss = self._sharded.policy.imitation_loss(observations, np.stack(actions), sft.label_smoothing)
                (loss.sum() / share).backward()
                total += loss.sum().item() / share
            self._sharded.step(self._optimizer, self._config.train.max_grad_norm)
            self._schedule.step()
        return self._sharded.reduce([total / steps])[0] / dist.get_world_size()
