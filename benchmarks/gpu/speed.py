"""Speed and peak memory of acting and of the update, eager and compiled: one rank, without Ray or a simulator."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.gpu.flops import model_flops, peak_tflops
from benchmarks.gpu.stage import Context, Skipped, require
from benchmarks.shaped import open_job, play
from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.limits import GIB
from vla_rl.runtime.fitting import with_changes
from vla_rl.runtime.gpus import read_cards
from vla_rl.runtime.machine import Machine
from vla_rl.runtime.memory import CUDA_BYTES, tensors_of
from vla_rl.runtime.tensors import total
from vla_rl.training.compiling import CompiledBlocks
from vla_rl.training.sharding import ShardedPolicy
from vla_rl.training.tuning import agree_on_sharding, free_memory
from vla_rl.training.update import Update

_BATCH, _SMALL_BATCH = 16, 2  # observations when acting, and chunks in a micro-batch


def full_fine_tuning(context: Context) -> None:
    """The whole 7B would need 120 GB. A quarter of its blocks run the same kernels, in the same proportions."""
    _run(context, "7b-quarter", "8x80gb", batches=16)


def lora(context: Context) -> None:
    _run(context, "7b", "1x24gb", batches=6)


def _run(context: Context, shape: str, recipe: str, batches: int) -> None:
    options = context.options
    if options.device == "cpu" and not options.small:
        raise Skipped("On the CPU, this stage needs --small.")
    shape, batch, batches = ("tiny", _SMALL_BATCH, 2) if options.small else (shape, _BATCH, batches)
    sizes = [f"rollout.envs_per_rank={batch}", f"train.micro_batch_chunks={batch}"]
    settings = [f"device={options.device}", "precision=bf16", "ranks=1", *sizes]
    config, checkpoint = open_job(context.checkpoint(shape), f"libero_spatial+{recipe}", settings)
    context.record(shape=shape, recipe=recipe, batch=batch, chunks=batch * batches)

    used_by_others = sum(card.used for card in read_cards(1))
    rank = _Rank(context, config, checkpoint, batches)
    context.record(
        zero_stage=rank.config.memory.zero_stage,
        activation_checkpointing=rank.config.memory.activation_checkpointing,
        peak_tflops=rank.peak_tflops,
        tflop_per_chunk={phase: flops / 1e12 for phase, flops in rank.flops.items()},
    )
    context.record(eager=rank.measure())
    if options.device == "cuda":
        outside = sum(card.used for card in read_cards(1)) - used_by_others - torch.cuda.memory_reserved()
        context.record(cuda_context_gib=outside / GIB if outside > 0 else None, planned_context_gib=CUDA_BYTES / GIB)
    if options.compile:
        began = time.monotonic()
        rank.sharded.gather()
        why_eager = rank.blocks.warm_up(learns=True, must_be_faster=False)
        context.record(compile_seconds=time.monotonic() - began)
        require(not why_eager, f"The check of the compiled blocks failed: {why_eager}.")
        context.record(compiled=rank.measure())
        require(not rank.blocks.eager_calls, f"{rank.blocks.eager_calls} calls fitted no compiled graph.")


class _Rank:
    """Built as vla_rl/runtime/rank.py builds one. Its episodes are of noise."""

    def __init__(self, context: Context, config: Config, checkpoint: Checkpoint, batches: int) -> None:
        assert config.precision and config.rollout.envs_per_rank
        self._on_gpu = config.device == "cuda"
        device = _open_device(context)
        free = free_memory(device, deterministic=False)
        self.config = config = with_changes(config, agree_on_sharding(config, "train", checkpoint, device, free, 1))
        planned = tensors_of(config, "train", checkpoint).on_device()
        self._planned = {"acting": total(planned["rollout"]), "update": total(planned["update"])}
        if (needed := max(self._planned.values()) + CUDA_BYTES) > free:
            raise Skipped(f"It needs about {needed / GIB:.0f} GiB, and {free / GIB:.0f} GiB are free.")

        policy = checkpoint.load()
        self.blocks = CompiledBlocks(policy)
        self.sharded = ShardedPolicy(policy, device, config.precision, config.memory)
        self._update = Update(self.sharded, config, checkpoint)
        self.sharded.gather()
        self._episodes = play(policy, config.rollout.envs_per_rank, batches)
        self._batches = [[ep.chunks[i].record.observation for ep, _ in self._episodes] for i in range(batches)]
        self.flops = model_flops(policy, self._batches[0][0])
        known = peak_tflops(torch.cuda.get_device_name(device)) if self._on_gpu else None
        self.peak_tflops = context.options.peak_tflops or known

    def measure(self) -> dict[str, Any]:
        # The first time creates Adam's state, and lets the libraries load and choose their kernels.
        self.sharded.gather()
        self._act()
        self._learn()
        self.sharded.gather()
        acting, update = self._timed("acting", self._act), self._timed("update", self._learn)
        return {"acting": acting, "update": update | {"micro_batch_chunks": self._update.micro_batches.size}}

    def _act(self) -> None:
        """As in a rollout, the next batch starts before the results of the last one are read."""
        rng, temperature = np.random.default_rng(0), self.config.rollout.temperature
        pending: Any = ()
        for batch in self._batches:
            previous, pending = pending, self.sharded.policy.act(batch, [rng] * len(batch), temperature)
            list(previous)
        list(pending)

    def _learn(self) -> None:
        metrics = self._update([self._episodes])
        require(not metrics["skipped"] and metrics["grad_norm"] > 0, f"The update made no optimiser step: {metrics}")

    def _timed(self, phase: str, work: Callable[[], None]) -> dict[str, Any]:
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        work()
        if self._on_gpu:
            torch.cuda.synchronize()
        rate = sum(map(len, self._batches)) / (time.perf_counter() - began)
        tflops = rate * self.flops[phase] / 1e12
        return {
            "chunks_per_second": rate,
            "tflops": tflops,
            "flops_utilisation": self.peak_tflops and tflops / self.peak_tflops,
            "peak_gib": torch.cuda.max_memory_allocated() / GIB if self._on_gpu else None,
            "planned_gib": self._planned[phase] / GIB,
        }


def _open_device(context: Context) -> torch.device:
    """Also starts a process group of one rank."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(min(Machine.read().cores.amount, 8))  # torch would count all cores of a shared host
    on_gpu = context.options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(0)
        torch.backends.cuda.enable_cudnn_sdp(False)
        context.record(cuda=torch.version.cuda)
    store = dist.FileStore(str(context.scratch / f"{context.name}.store"), 1)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=0, world_size=1)
    return torch.device("cuda", 0) if on_gpu else torch.device("cpu")
