"""The ranks choose their sharding themselves, since only they can see their devices."""

import torch
import torch.distributed as dist

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import ResolvedConfig
from vla_rl.jobs import JobKind
from vla_rl.machine.host import Machine
from vla_rl.preflight.fitting import Changes, MemoryBudget, choose_sharding
from vla_rl.preflight.memory import CUDA_BYTES, MemoryEstimator
from vla_rl.suite import open_suite


def free_memory(device: torch.device, deterministic: bool) -> int:
    """The bytes available to the job on this rank's GPU, or on its host if it runs on the CPU."""
    if device.type == "cpu":
        return Machine.read().free_memory.amount
    free, total = torch.cuda.mem_get_info()
    # The estimate has its own allowance for the context, which exists by now.
    return total if deterministic else min(free + int(CUDA_BYTES), total)


def agree_on_sharding(
    config: ResolvedConfig, kind: JobKind, checkpoint: Checkpoint, device: torch.device, free: int, ranks_per_node: int
) -> Changes:
    """A collective: the shard group and the ZeRO stage that suit the rank with the least memory."""
    dist.all_reduce(least := torch.tensor(free, device=device), dist.ReduceOp.MIN)
    estimator, limit = MemoryEstimator(kind, open_suite(config.env), checkpoint, ranks_per_node), least.item()
    budget = MemoryBudget(estimator, host=None if config.device == "cuda" else limit, gpu=limit)
    return choose_sharding(config, ranks_per_node, budget.fits)
