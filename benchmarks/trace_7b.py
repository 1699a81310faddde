"""Traces a training step of each 7B recipe with fake tensors and a fake process group. Fails unless it fits its GPU.

The real model, sharding and update run, on tensors that have sizes and no data. They are all on one fake device, so
the trace counts what a recipe offloads too. The plan's figure for that is subtracted, and its allowances for CUDA and
for LIBERO's simulators are added.
"""

import argparse
import contextlib
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from shaped import GIB, open_job, roll_out, write_checkpoint
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from vla_rl.checkpoints.lora import Adapter
from vla_rl.jobs import TRAIN
from vla_rl.learner import sharding
from vla_rl.learner.fsdp import make_mesh
from vla_rl.learner.update import Update
from vla_rl.preflight.fitting import choose_sharding, with_changes
from vla_rl.preflight.memory import MemoryEstimator, tensors_of
from vla_rl.preflight.tensors import total
from vla_rl.suite import open_suite

RECIPES = {"1x24gb": (1, 24, 4), "8x32gb": (8, 32, 8), "8x80gb": (8, 80, 4)}  # GPUs, GiB, and a micro-batch for auto
CPU = torch.device("cpu")


class Meter(TorchDispatchMode):
    """The bytes of all live storages. FSDP frees and fills some of them by resizing."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the local shards
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.see(tensor.untyped_storage())
        return result

    def see(self, storage) -> None:
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.now
        return peak

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


class AnyValues(TorchFunctionMode):
    """Returns dummy values where the code reads a tensor's data. No size depends on them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        match getattr(func, "__name__", ""):
            case "numpy":
                return np.zeros(args[0].shape, np.float32 if args[0].is_floating_point() else np.int64)
            case "tolist":
                return np.ones(args[0].shape).tolist()
            case "item" | "__float__":
                return 1.0
            case "__bool__":
                return True
        return func(*args, **(kwargs or {}))


class AmongEqualRanks(sharding.ShardedPolicy):
    def reduce(self, values, op=dist.ReduceOp.SUM):
        numbers = values.tolist() if isinstance(values, torch.Tensor) else values
        return [number * (dist.get_world_size() if op == dist.ReduceOp.SUM else 1) for number in numbers]


@contextlib.contextmanager
def fake_rank(config, checkpoint, meter):
    """Rank 0's sharded policy and update. `meter` sees every operation from before the sharding on."""
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def load_without_data():
        """Files cannot be read among fake tensors, and peft cannot add an adapter there."""
        policy = checkpoint.load()
        if config.model.lora_rank:
            Adapter.new(policy)
        for module in policy.module.modules():
            for name, weight in module.named_parameters(recurse=False):
                with fake:
                    setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
        return policy

    policy, reference = load_without_data(), load_without_data() if config.algorithm.kl_coef else None

    def propagate_unseen(*arguments):
        with _disable_current_modes():  # DTensor works out shapes on whole tensors that never exist
            return propagate(*arguments)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.ranks)
    with (
        mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", propagate_unseen),
        mock.patch.object(sharding, "make_mesh", return_value=make_mesh(CPU, config.memory.shard_group)),
        mock.patch.object(checkpoint, "load", return_value=reference),
        fake,
        AnyValues(),
        meter,
    ):
        sharded = AmongEqualRanks(policy, CPU, config.precision, config.memory)
        yield sharded, Update(sharded, config, checkpoint)
    dist.destroy_process_group()


def open_recipe(folder: Path, recipe: str, nodes: int = 1, settings: Sequence[str] = ()):
    """On nodes with the recipe's GPUs, with the sharding that the ranks would choose there."""
    gpus, gpu_gib, chunks = RECIPES[recipe]
    job = f"device=cuda precision=bf16 ranks={nodes * gpus} rollout.envs_per_rank=8".split()
    config, checkpoint = open_job(folder, f"libero_spatial+{recipe}", [*job, *settings])

    def fits(candidate) -> bool:
        return MemoryEstimator(TRAIN, open_suite(config.env), checkpoint).estimate(candidate).gpu_peak <= gpu_gib * GIB

    return with_changes(config, choose_sharding(config, gpus, fits) | {"train.micro_batch_chunks": chunks}), checkpoint


def trace(config, checkpoint) -> dict[str, int]:
    """The peaks of the second step, which begins with Adam's state in place."""
    meter, resize = Meter(), torch.UntypedStorage.resize_

    def resize_and_see(storage, size):
        resize(storage, size)
        meter.see(storage)

    with (
        mock.patch.object(torch.UntypedStorage, "resize_", resize_and_see),
        fake_rank(config, checkpoint, meter) as (sharded, update),
    ):
        update([_gathered(sharded, 1)])
        meter.take_peak()
        episodes = _gathered(sharded, config.rollout.envs_per_rank)
        rollout = meter.take_peak()
        update([(episodes * 2 * config.train.micro_batch_chunks)[: 2 * config.train.micro_batch_chunks]])
    return {"rollout": rollout, "update": meter.take_peak()}


def _gathered(sharded, envs: int) -> list:
    sharded.gather()
    return roll_out(sharded.policy, envs, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--shape", default="7b")
    arguments, over = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), arguments.shape, sparse=True)
        for recipe in arguments.recipes:
            gpu_gib, (config, checkpoint) = RECIPES[recipe][1], open_recipe(Path(folder), recipe)
            planned = tensors_of(with_changes(config, {"memory.offload": "none"}), TRAIN, checkpoint).on_device()
            needs = MemoryEstimator(TRAIN, open_suite(config.env), checkpoint).estimate(config).gpu
            for phase, traced in trace(config, checkpoint).items():
                beside_tensors = needs[phase]["simulators"] + needs[phase]["CUDA and fragments"]
                offloaded = total(planned[phase]) - (total(needs[phase]) - beside_tensors)
                needed = traced - offloaded + beside_tensors
                over += [recipe] * (needed > gpu_gib * GIB)
                print(
                    f"{recipe} at ZeRO stage {config.memory.zero_stage}, {phase}: "
                    f"traced {traced / GIB:.2f} GiB, planned {total(planned[phase]) / GIB:.2f}; "
                    f"{offloaded / GIB:.2f} offloaded; with CUDA and simulators {needed / GIB:.1f} of {gpu_gib}",
                    flush=True,
                )
    if over:
        sys.exit(f"Too large for the GPU: {', '.join(over)}")


if __name__ == "__main__":
    main()
