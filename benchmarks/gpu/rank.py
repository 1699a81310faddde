"""One rank without Ray or a simulator, whose acting and update can be timed."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.gpu.flops import model_flops, peak_tflops
from benchmarks.gpu.stage import Context, Skipped, require
from benchmarks.shaped import open_job, roll_out
from vla_rl.jobs import TRAIN
from vla_rl.learner.compiling import CompiledBlocks
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.training_rank import agree_on_sharding, free_memory
from vla_rl.learner.update import Update
from vla_rl.machine.host import Machine
from vla_rl.preflight.fitting import with_changes
from vla_rl.preflight.memory import CUDA_BYTES, tensors_of
from vla_rl.preflight.tensors import total
from vla_rl.sampling import Sampling
from vla_rl.utils.limits import GIB

_BATCH, _SMALL_BATCH = 16, 2  # observations when acting, and chunks in a micro-batch


class BareRank:
    """Built as vla_rl/learner/rank.py builds one. It has `batches` batches of episodes on noise."""

    def __init__(self, context: Context, shape: str, recipe: str, batches: int) -> None:
        options, self._context = context.options, context
        self._on_gpu = options.device == "cuda"
        if not (self._on_gpu or options.small):
            raise Skipped("On the CPU, this stage needs --small.")
        shape, batch, batches = ("tiny", _SMALL_BATCH, 2) if options.small else (shape, _BATCH, batches)
        settings = [f"device={options.device}", "precision=bf16", "ranks=1"]
        settings += [f"rollout.envs_per_rank={batch}", f"train.micro_batch_chunks={batch}"]
        config, checkpoint = open_job(context.checkpoint(shape), f"libero_spatial+{recipe}", settings)
        self._sampling = Sampling(temperature=config.rollout.temperature)

        device = open_device(context)
        free = free_memory(device, deterministic=False)
        config = with_changes(config, agree_on_sharding(config, TRAIN, checkpoint, device, free, 1))
        context.record(shape=shape, recipe=recipe, batch=batch, zero_stage=config.memory.zero_stage)
        planned = tensors_of(config, TRAIN, checkpoint).on_device()
        self._planned = {"acting": total(planned["rollout"]), "update": total(planned["update"])}
        if (needed := max(self._planned.values()) + CUDA_BYTES) > free:
            raise Skipped(f"It needs about {needed / GIB:.0f} GiB, and {free / GIB:.0f} GiB are free.")

        policy = checkpoint.load()
        self._blocks = CompiledBlocks(policy)
        self._sharded = ShardedPolicy(policy, device, "bf16", config.memory)
        self._update = Update(self._sharded, config, checkpoint)
        self._sharded.gather()
        self._episodes = roll_out(policy, batch, batches)
        self._batches = [[ep.chunks[i].record.observation for ep, _ in self._episodes] for i in range(batches)]
        self._flops = model_flops(policy, self._batches[0][0])
        self._peak_tflops = options.peak_tflops or (peak_tflops(torch.cuda.get_device_name()) if self._on_gpu else None)

    def compile(self) -> None:
        """With a job's check against the eager blocks. From then on the rank runs compiled."""
        began = time.monotonic()
        self._sharded.gather()
        why_eager = self._blocks.warm_up(learns=True, must_be_faster=False)
        self._context.record(compile_seconds=time.monotonic() - began)
        require(not why_eager, f"The check of the compiled blocks failed: {why_eager}.")

    def measure(self) -> dict[str, Any]:
        # The first round creates Adam's state, and lets the libraries load and choose their kernels.
        self._sharded.gather()
        self._act()
        self._learn()
        self._sharded.gather()
        acting, update = self._timed("acting", self._act), self._timed("update", self._learn)
        require(not self._blocks.eager_calls, f"{self._blocks.eager_calls} calls fitted no compiled graph.")
        return {"acting": acting, "update": update | {"micro_batch_chunks": self._update.micro_batches.size}}

    def _act(self) -> None:
        """As in a rollout, the next batch starts before the results of the last one are read."""
        rng = np.random.default_rng(0)
        pending: Any = ()
        for batch in self._batches:
            previous, pending = pending, self._sharded.policy.decide(batch, [rng] * len(batch), self._sampling)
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
        chunks = sum(map(len, self._batches))
        per_second = chunks / (time.perf_counter() - began)
        tflops = per_second * self._flops[phase] / 1e12
        return {
            "chunks": chunks,
            "chunks_per_second": per_second,
            "tflop_per_chunk": self._flops[phase] / 1e12,
            "tflops": tflops,
            "flops_utilisation": self._peak_tflops and tflops / self._peak_tflops,
            "peak_gib": torch.cuda.max_memory_allocated() / GIB if self._on_gpu else None,
            "planned_gib": self._planned[phase] / GIB,
        }


def open_device(context: Context) -> torch.device:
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
