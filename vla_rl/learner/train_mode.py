"""Dropout and batch norm in the learning passes of `sft`. At all other times a policy is in eval mode."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

from vla_rl.learner.sharding import ShardedPolicy


@contextlib.contextmanager
def train_mode(sharded: ShardedPolicy, seed: int, step: int) -> Iterator[None]:
    """A collective. The noise follows from the seed, the step and the rank, so a resumed run repeats it."""
    if not sharded.policy.has_train_mode:
        yield
        return
    model = sharded.policy.module
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    # An adapter's checkpoint holds no running statistics, so under LoRA they are all frozen.
    frozen = [norm for norm in norms if sharded.adapter or not all(w.requires_grad for w in norm.parameters(False))]
    buffers = [values for norm in norms if norm not in frozen for values in norm.buffers(recurse=False)]
    running = [(values, values.clone()) for values in buffers if values.is_floating_point()]
    with torch.random.fork_rng(devices=[sharded.device] if sharded.device.type == "cuda" else []):
        torch.manual_seed(int(np.random.default_rng([seed, step, dist.get_rank()]).integers(2**63)))
        model.train()
        for norm in frozen:
            norm.eval()
        try:
            yield
        finally:
            model.eval()
    # Averaged, since all ranks must act alike and only one of them saves. Values that overflowed are discarded.
    for values, before in running:
        dist.all_reduce(values)
        values.copy_(torch.where(values.isfinite().all(), values / dist.get_world_size(), before))
