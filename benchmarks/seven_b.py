"""Speed and peak memory of training a 7B-shaped policy with random weights, without Ray or a simulator.

    python benchmarks/seven_b.py 1x24gb
    python benchmarks/seven_b.py 8x80gb ranks=8 memory.freeze_vision=true
    python benchmarks/seven_b.py 1x24gb --shape small device=cpu precision=float32 train.micro_batch_chunks=4

The 7B weights take 15 GB in $TMPDIR.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import torch
from shaped import GIB, SHAPES, on_ranks, open_job, play, status, write_checkpoint

from vla_rl.config.memory import AUTO
from vla_rl.config.recipe import HARDWARE
from vla_rl.runtime.fitting import with_changes
from vla_rl.runtime.memory import tensors_of
from vla_rl.runtime.tensors import total
from vla_rl.training.probe import probe_micro_batch
from vla_rl.training.sharding import ShardedPolicy
from vla_rl.training.update import Update


def measure(config, checkpoint, chunks: int, rank: int) -> str:
    on_gpu, envs = config.device == "cuda", config.rollout.envs_per_rank
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    sharded = ShardedPolicy(checkpoint.load(), device, config.precision, config.memory)
    if config.train.micro_batch_chunks == AUTO:
        adam = tensors_of(config, "train", checkpoint).on_device()["update"]["Adam"]
        config = with_changes(config, {"train.micro_batch_chunks": probe_micro_batch(sharded, adam, envs * chunks)})
    update = Update(sharded, config, checkpoint)
    for _ in range(2):  # the first step warms up, and makes Adam's state
        sharded.gather()
        began = now()
        episodes = play(sharded.policy, envs, chunks)
        played = now()
        assert not update([episodes])["skipped"]
        ended = now()
    peak = torch.cuda.max_memory_allocated() if on_gpu else status("VmHWM")
    planned = max(map(total, tensors_of(config, "train", checkpoint).on_device().values()))
    return (
        f"rank {rank}: {envs * chunks / (played - began):.1f} observations a second; update of {envs * chunks} chunks "
        f"by {config.train.micro_batch_chunks} in {ended - played:.1f} s; peak {peak / GIB:.2f} GiB "
        f"{'of tensors' if on_gpu else 'resident'} (planned tensors: {planned / GIB:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=HARDWARE)
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[])
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--chunks", type=int, default=4, help="in each env's episode")
    arguments = parser.parse_intermixed_args()
    job = ["device=cuda", "precision=bf16", "ranks=1", "rollout.envs_per_rank=8", *arguments.settings]
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), arguments.shape)
        config, checkpoint = open_job(Path(name), f"libero_spatial+{arguments.recipe}", job)
        work = functools.partial(measure, config, checkpoint, arguments.chunks)
        print(*on_ranks(work, config.ranks, Path(name), "nccl" if config.device == "cuda" else "gloo"), sep="\n")


if __name__ == "__main__":
    main()
