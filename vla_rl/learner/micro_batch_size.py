"""`train.micro_batch_chunks=auto`: the largest power of two whose pass fits in every rank's memory."""

import contextlib
import re
from pathlib import Path

import torch
import torch.distributed as dist

from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.machine.host import Machine
from vla_rl.sampling import Sampling
from vla_rl.utils import activity

MAX_CHUNKS = 256
_USABLE = 0.85  # of free memory; the rest allows for fragmentation
_LONG_INSTRUCTION = "pick up the red block and " * 8


def probe_micro_batch(sharded: ShardedPolicy, reserved: int, max_chunks: int = MAX_CHUNKS) -> int:
    """A collective, which changes no weight. `reserved` is the bytes of this rank's device that is kept for other uses.

    A rank that runs out of memory would leave the others stuck in a collective. So the size is doubled only if twice
    the current peak fits, which is more than the doubled size can need.
    """
    meter = _CudaMeter() if sharded.device.type == "cuda" else _HostMeter()
    sharded.gather()
    policy = sharded.policy
    [decision] = policy.decide([policy.blank_observation(_LONG_INSTRUCTION)], sampling=Sampling())
    record = policy.without_cache(decision.record)  # any record may lose its cache, and then needs more memory
    is_local = sharded.zero_stage == 1

    def run(size: int) -> None:
        if not is_local:
            sharded.before_collective_pass(is_last=True)
        logprobs, entropy, _ = policy.evaluate([record] * size, Sampling())
        (logprobs.sum() + entropy.sum()).backward()
        activity.beat()

    with sharded.accumulating_locally() if is_local else contextlib.nullcontext():
        run(1)  # its gradients stay, as they do between the micro-batches of a step
        free, size = _USABLE * (meter.start() - reserved), 1
        while 2 * size <= max_chunks:
            run(size)
            if not sharded.reduce([2 * meter.peak() <= free], dist.ReduceOp.MIN)[0]:
                break
            size *= 2
    sharded.reshard()
    policy.module.zero_grad()
    torch.cuda.empty_cache()  # for the simulators, which are other processes
    return size


class _CudaMeter:
    def start(self) -> int:
        """Returns the free bytes."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0]

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() - self._before


class _HostMeter:
    """Reads the peak since the process began, so an earlier peak makes the micro-batch smaller than it could be."""

    def start(self) -> int:
        self._before = _status("VmRSS")
        return Machine.read().free_memory.amount // dist.get_world_size()

    def peak(self) -> int:
        return _status("VmHWM") - self._before


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
