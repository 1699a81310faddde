"""Speed and peak memory of training a 7B-shaped policy with random weights, without Ray or a simulator.

    python benchmarks/seven_b.py 1x24gb
    python benchmarks/seven_b.py 8x80gb ranks=8 memory.freeze_vision=true
    python benchmarks/seven_b.py 1x24gb --shape small device=cpu precision=float32 train.micro_batch_chunks=4

Model FLOPs utilisation counts the matrix products of one forward and one backward pass of each chunk, and so no
recomputation, against --peak-tflops. The 7B weights take 15 GB in $TMPDIR.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import torch
from shaped import GIB, SHAPES, on_ranks, open_job, play, status, write_checkpoint
from torch.utils.flop_counter import FlopCounterMode

from vla_rl.config.memory import AUTO
from vla_rl.config.recipe import HARDWARE
from vla_rl.runtime.fitting import with_changes
from vla_rl.runtime.memory import tensors_of
from vla_rl.runtime.tensors import total
from vla_rl.training.probe import probe_micro_batch
from vla_rl.training.sharding import ShardedPolicy
from vla_rl.training.update import Update

# Dense bf16, by a part of the card's name. The first that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989}
PEAK_TFLOPS |= {"A100": 312, "A800": 312, "RTX 4090": 165}


def chunk_flops(policy, record) -> tuple[int, int]:
    """Of acting on one observation, and of learning from it. Counted on a copy without weights or recomputation."""
    with torch.device("meta"):
        model = type(policy.module)(policy.module.config)
    adapted = policy.adapter.layers if policy.adapter else {}
    trained = {name for name, weight in policy.module.named_parameters() if weight.requires_grad}
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)
    inputs = policy.processor([record.observation], torch.device("meta"), record.features)
    with FlopCounterMode(display=False) as acting, torch.no_grad():
        model(**policy.processor([record.observation], torch.device("meta")))
    for name in adapted:  # an adapter's own products are few, but gradients must flow back to it
        model.get_submodule(name).register_forward_hook(lambda _layer, _inputs, output: output.requires_grad_())
    with FlopCounterMode(display=False) as learning:
        model(**inputs).logits.sum().backward()
    return acting.get_total_flops(), learning.get_total_flops()


def measure(config, checkpoint, chunks: int, peak_tflops: float | None, rank: int) -> str:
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
    if on_gpu and not peak_tflops:
        card = torch.cuda.get_device_name(device)
        peak_tflops = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in card), None)

    def speed(seconds: float, flops: int) -> str:
        rate = envs * chunks / seconds
        tflops = rate * flops / 1e12
        utilisation = f"{tflops / peak_tflops:.0%}" if peak_tflops else "unknown without --peak-tflops"
        return f"{rate:.1f} observations a second, {tflops:.3g} TFLOPS, model FLOPs utilisation {utilisation}"

    acting, learning = chunk_flops(sharded.policy, episodes[0][0].chunks[0].record)
    return (
        f"rank {rank}\n  acting by {envs}: {speed(played - began, acting)}\n"
        f"  update of {envs * chunks} chunks by {config.train.micro_batch_chunks}, in {ended - played:.1f} s: "
        f"{speed(ended - played, learning)}\n"
        f"  peak {peak / GIB:.2f} GiB {'of tensors' if on_gpu else 'resident'} (planned tensors: {planned / GIB:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=HARDWARE)
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[])
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--chunks", type=int, default=4, help="in each env's episode")
    parser.add_argument("--peak-tflops", type=float, help="of one device; known for the usual cards")
    arguments = parser.parse_intermixed_args()
    job = ["device=cuda", "precision=bf16", "ranks=1", "rollout.envs_per_rank=8", *arguments.settings]
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), arguments.shape)
        config, checkpoint = open_job(Path(name), f"libero_spatial+{arguments.recipe}", job)
        work = functools.partial(measure, config, checkpoint, arguments.chunks, arguments.peak_tflops)
        print(*on_ranks(work, config.ranks, Path(name), "nccl" if config.device == "cuda" else "gloo"), sep="\n")


if __name__ == "__main__":
    main()
