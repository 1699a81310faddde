"""The settings that the ranks choose for themselves, since only they can see their devices."""

import torch
import torch.distributed as dist

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import ResolvedConfig
from vla_rl.jobs import JobKind
from vla_rl.learner.sharding import is_large
from vla_rl.machine.host import Machine
from vla_rl.policy import Policy
from vla_rl.preflight.fitting import Changes, choose_sharding
from vla_rl.preflight.memory import CUDA_BYTES, estimate
from vla_rl.suite import open_suite


def should_compile(config: ResolvedConfig, kind: JobKind, policy: Policy) -> bool:
    """`auto` leaves out the jobs that are too short to gain, and those whose bits must not depend on a timing."""
    if config.compile != "auto":
        return bool(config.compile)
    return config.device == "cuda" and kind.learns and is_large(policy) and not config.deterministic


def free_memory(device: torch.device, deterministic: bool) -> int:
    """The bytes that the job can count on: of this rank's card, or on the CPU of its host."""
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
    suite, room = open_suite(config.env), least.item()

    def fits(candidate: ResolvedConfig) -> bool:
        needs = estimate(candidate, kind, suite, checkpoint, ranks_per_node)
        return (needs.gpu_peak or needs.host_peak) <= room

    return choose_sharding(config, ranks_per_node, fits)
