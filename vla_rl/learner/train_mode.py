"""Dropout and batch norm in the learning passes of `sft`. At all other times a policy is in eval mode."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from vla_rl.learner.sharding import ShardedPolicy


class TrainMode:
    def __init__(self, sharded: ShardedPolicy) -> None:
        self._policy, self._device = sharded.policy, sharded.device
        norms = [module for module in self._policy.module.modules() if getattr(module, "track_running_stats", False)]
        # An adapter's checkpoint holds no running statistics, so under LoRA they are all frozen.
        self._frozen = [norm for norm in norms if sharded.adapter or _is_frozen(norm)]
        self._norms = [norm for norm in norms if norm not in self._frozen]

    @contextlib.contextmanager
    def during(self, seed: int, step: int) -> Iterator[None]:
        """A collective. The noise follows from the seed, the step and the rank, so a resumed run repeats it."""
        if not self._policy.has_train_mode:
            yield
            return
        before = [values.clone() for values in self._running_statistics()]
        with torch.random.fork_rng(devices=[self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(int(np.random.default_rng([seed, step, dist.get_rank()]).integers(2**63)))
            self._policy.module.train()
            for norm in self._frozen:
                norm.eval()
            try:
                yield
            finally:
                self._policy.module.eval()
        # Averaged, since all ranks must act alike and only one of them saves. Values that overflowed are discarded.
        for values, old in zip(self._running_statistics(), before, strict=True):
            dist.all_reduce(values)
            values.copy_(torch.where(values.isfinite().all(), values / dist.get_world_size(), old))

    def _running_statistics(self) -> list[Tensor]:
        return [values for norm in self._norms for values in norm.buffers(recurse=False) if values.is_floating_point()]


def _is_frozen(module: nn.Module) -> bool:
    return any(not weight.requires_grad for weight in module.parameters(recurse=False))
