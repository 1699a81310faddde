"""Compares `vla-rl plan` with the peak resident memory of real ranks on the CPU. Fails if they differ by over 15%.

A rank acts, updates twice and saves. Its peak is counted from its size after a step of a tiny model, which represents
the plan's fixed part: Python and torch. With --loading, this measures the ranks' own memory as they load instead.
"""

import argparse
import ctypes
import functools
import gc
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path

import peft  # noqa: F401  (once, and not in each rank)
import torch
from shaped import SHIPPED, on_ranks, open_job, roll_out, status, write_checkpoint

from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.model import ModelSettings
from vla_rl.jobs import TRAIN
from vla_rl.learner.rollout.records import RecordStore
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.preflight.memory import MemoryEstimator, tensors_of
from vla_rl.preflight.tensors import total
from vla_rl.sampling import Sampling
from vla_rl.suite import open_suite

CPU, MAX_STEPS = torch.device("cpu"), 128
JOB = "device=cpu precision=float32 ranks=1 rollout.envs_per_rank=2 train.micro_batch_chunks=2 train.groups=2"
JOB += f" memory.zero_stage=3 env.max_steps={MAX_STEPS}"
OPTIONS = [
    "",
    "model.lora_rank=16 memory.zero_stage=1",
    "memory.freeze_vision=true",
    "memory.activation_checkpointing=true",
    "train.micro_batch_chunks=1",
    "train.groups=16",
    "train.groups=16 memory.trajectory_gib=0.05",
    "ranks=2",
    "ranks=2 memory.zero_stage=2",
    "ranks=2 memory.zero_stage=1",
    "ranks=2 memory.shard_group=1",
]


def warm_up() -> None:
    """Brings in the libraries' code and caches."""
    sharded = ShardedPolicy(open_checkpoint(ModelSettings(path=str(SHIPPED))).load(), CPU, "float32")
    sharded.policy.evaluate([sharded.filler.record], Sampling()).logprobs.sum().backward()
    sharded.step(torch.optim.AdamW(sharded.parameters, fused=True), 0.0, 1.0)
    del sharded
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def peak_of_a_step(config, checkpoint, scratch: Path, rank: int) -> int:
    warm_up()
    before = status("VmRSS")
    sharded = ShardedPolicy(checkpoint.load(), CPU, config.precision, config.memory)
    Path("/proc/self/clear_refs").write_text("5")  # so far the peak has the mapped file, which the kernel can drop
    update, store = Update(sharded, config, checkpoint), RecordStore(config.memory.trajectory_gib)
    sharded.gather()
    update([roll_out(sharded.policy, 1, 1)])  # Adam's state comes with the first step
    sharded.gather()
    episodes = roll_out(sharded.policy, 2, config.train.micro_batch_chunks)
    # Copies stand for the rest of the batch, which would take long to roll out and to learn from.
    record = pickle.dumps(episodes[0][0].chunks[0].record)
    count = config.train.groups * config.algorithm.group_size * MAX_STEPS // 8 // config.ranks
    episodes_kept = [store.keep(0, pickle.loads(record)) for _ in range(count - 2 * config.train.micro_batch_chunks)]
    update([episodes])
    (scratch / "resume").mkdir(exist_ok=True)
    assert not sharded.save(scratch, update.optimizer).error and episodes_kept
    return status("VmHWM") - before


def peak_of_loading(config, checkpoint, rank: int) -> int:
    """Without the mapped file, which the ranks share."""
    warm_up()
    seen = [status("RssAnon")]

    def watch() -> None:
        while True:
            seen.append(status("RssAnon"))
            time.sleep(0.001)

    threading.Thread(target=watch, daemon=True).start()
    ShardedPolicy(checkpoint.load(), CPU, config.precision, config.memory)
    return max(seen) - seen[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["small", "medium", "large"])
    parser.add_argument("--loading", action="store_true")
    arguments, worst = parser.parse_args(), 0.0
    torch.set_num_threads(1)
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as scratch_name:
            folder, scratch = Path(name), Path(scratch_name)
            write_checkpoint(folder, shape)
            for option in ["ranks=1", "ranks=2", "ranks=4"] if arguments.loading else OPTIONS:
                config, checkpoint = open_job(folder, "libero_spatial", f"{JOB} {option}".split())
                tensors = tensors_of(config, TRAIN, checkpoint)
                case = f"{shape} ({tensors.parameters / 1e6:.0f}M) {option or 'no option'}"
                if arguments.loading:
                    peaks = on_ranks(functools.partial(peak_of_loading, config, checkpoint), config.ranks, scratch)
                    print(
                        f"{case}: {max(peaks) >> 20} MiB per rank; float32 weights {4 * tensors.parameters >> 20} MiB"
                    )
                    continue
                planned = max(map(total, tensors.on_host().values()))
                planned += MemoryEstimator(TRAIN, open_suite(config.env), checkpoint).episode_bytes(config)[0]
                work = functools.partial(peak_of_a_step, config, checkpoint, scratch)
                measured = max(on_ranks(work, config.ranks, scratch))
                worst = max(worst, abs(error := planned / measured - 1))
                print(f"{case}: plan {planned >> 20} MiB, measured {measured >> 20} MiB, {error:+.0%}", flush=True)
    if worst > 0.15:
        sys.exit(f"The plan is off by up to {worst:.0%}.")


if __name__ == "__main__":
    main()
