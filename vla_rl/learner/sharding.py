"""A policy under FSDP2. One rank takes the same path as many, and the model does not know of it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from vla_rl.checkpoints.adapter import STEM
from vla_rl.checkpoints.merged_lora import unmerge_for
from vla_rl.checkpoints.shards import optimizer_tensors, size_of, write_shards
from vla_rl.config.memory import MemorySettings
from vla_rl.errors import RunError
from vla_rl.learner.fsdp import Shards, make_mesh
from vla_rl.learner.gradients import WholeGradients
from vla_rl.learner.offload import return_freed_memory, step_from_host
from vla_rl.policy import DTYPES, Policy
from vla_rl.runs.retention import CheckpointBytes
from vla_rl.sizes import FILE_BYTES
from vla_rl.storage.manifest import RESUME, Written

_MOST_SKIPS = 5  # optimiser steps in a row
_MOST_GROWTH, _SMALL_RMS = 3, 0.02  # of the weights in one optimiser step; smaller ones may be new, and grow faster
_LARGE_MODEL = 10_000_000  # parameters


class ShardedPolicy:
    """Every method is a collective. Between `gather` and `reshard`, a rank can run the model on its own."""

    def __init__(
        self, policy: Policy, device: torch.device, precision: str, memory: MemorySettings | None = None
    ) -> None:
        self.policy, self.device, self._memory = policy, device, memory or MemorySettings()
        policy.compute_device, policy.compute_dtype = device, DTYPES[precision]
        if device.type == "cpu" and is_large(policy):
            return_freed_memory()
        if self._memory.freeze_vision:
            policy.freeze_vision()
        self.adapter = None
        if policy.checkpoint.settings.lora_rank:
            from vla_rl.checkpoints.lora import Adapter

            self.adapter = loaded if (loaded := Adapter(policy)).layers else Adapter.new(policy)
            unmerge_for(policy, policy.dtype)
        self.zero_stage = self._memory.zero_stage or 1
        self._root: Any = policy.module
        self._group = self._memory.shard_group or dist.get_world_size()
        self.mesh = make_mesh(device, self._group)
        self._shards = self._shard(policy.dtype)
        self.parameters = self._trained()
        self.filler = self._shards.first_decision  # for a rank that must join a pass, and has no chunk left
        self._skips = 0
        self._rms: float | None = None  # of the trained weights, after the latest optimiser step

    def _shard(self, dtype: torch.dtype) -> Shards:
        # LoRA's base stays out of FSDP, whose gathering would copy it even on one rank.
        base = set(self._root.parameters()) - set(self.adapter.weights().values()) if self.adapter else set()
        options: dict[str, Any] = {
            "mesh": self.mesh,
            # Weights stay float32: at RL's learning rates, most steps are too small to change a bf16 number.
            "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            "ignored_params": base,
            "reshard_after_forward": False if self.zero_stage == 2 else None,
        }
        if self._memory.offload == "all":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
        if self._memory.activation_checkpointing:
            for unit in self.policy.fsdp_units():
                unit.forward = functools.partial(_recomputed, unit.forward)  # a wrapper would rename the weights

        def stored_as(module: nn.Module) -> torch.dtype:
            return torch.float32 if base.isdisjoint(module.parameters(recurse=False)) else dtype

        return Shards(self.policy, self.device, stored_as, **options)

    def _trained(self) -> list[nn.Parameter]:
        """Sharded or gathered, as they are just now."""
        return [parameter for parameter in self._root.parameters() if parameter.requires_grad]

    def gather(self) -> None:
        self._shards.gather()

    def reshard(self) -> None:
        self._shards.reshard()

    @contextlib.contextmanager
    def summing_alone(self) -> Iterator[WholeGradients]:
        """For the backward passes of ZeRO stage 1, on gathered weights."""
        gradients = WholeGradients(self.parameters, self.mesh, self.device)
        self.gather()
        with gradients.collecting(self._trained()):
            yield gradients
        self.reshard()

    def before_collective_pass(self, is_last: bool) -> None:
        """At ZeRO stages 2 and 3. Only the last pass of an optimiser step reduces between the shard groups."""
        self._shards.hand_over_to_fsdp(keep_gathered=self.zero_stage == 2)
        self._root.set_reshard_after_backward(self.zero_stage != 2)
        self._root.set_requires_all_reduce(is_last)

    def step(self, optimizer: torch.optim.Optimizer, loss: float, max_grad_norm: float) -> float | None:
        """Clips the gradient and applies it. Returns its norm before clipping, or None if it was not finite.

        `loss` is that of all ranks, like the norm, so that they all skip the same steps.
        """
        self.reshard()
        value = self._clip(max_grad_norm)
        finite = np.isfinite([loss, value]).all()
        if finite:
            self._apply(optimizer)
        optimizer.zero_grad()
        self._skips = 0 if finite else self._skips + 1
        if self._skips == _MOST_SKIPS:
            raise RunError(
                f"The loss or the gradient was not finite in {_MOST_SKIPS} optimiser steps in a row (loss {loss}, norm "
                f"{value}). None of them was applied. Lower the learning rate, or set precision=float32."
            )
        return value if finite else None

    def _apply(self, optimizer: torch.optim.Optimizer) -> None:
        """Raises if the weights blow up, so that they are never saved."""
        before = self._weight_rms() if self._rms is None else self._rms
        if self._memory.offload == "optimizer":
            step_from_host(optimizer, self.parameters)
        else:
            optimizer.step()
        self.policy.version += 1
        self._rms = self._weight_rms()
        if not self._rms <= _MOST_GROWTH * max(before, _SMALL_RMS):
            raise RunError(
                f"Training diverged: one optimiser step took the weights' root mean square from {before:.3g} to "
                f"{self._rms:.3g}. They were not saved. Lower the learning rate, which was "
                f"{optimizer.param_groups[0]['lr']:g}."
            )

    @torch.no_grad()
    def _weight_rms(self) -> float:
        weights: list[Any] = self.parameters
        return self._norm([weight.to_local() for weight in weights]) / math.sqrt(sum(w.numel() for w in weights))

    @torch.no_grad()
    def _clip(self, most: float) -> float:
        gradients: list[Any] = [parameter.grad for parameter in self.parameters]
        shards = [gradient.to_local() for gradient in gradients if gradient is not None]
        if (norm := self._norm(shards)) > most:
            torch._foreach_mul_(shards, most / (norm + 1e-6))
        return norm

    def _norm(self, shards: list[Tensor]) -> float:
        """From each rank's own shards, since torch would ask NCCL to reduce a norm that is in host memory."""
        [squares] = self.reduce([torch.nn.utils.get_total_norm(shards).double().square().item()])
        return math.sqrt(squares * self._group / dist.get_world_size())  # each group holds every tensor whole

    def reduce(self, values: Any, op: Any = dist.ReduceOp.SUM) -> list[float]:
        """A list of numbers, combined over the ranks."""
        tensor = torch.as_tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, op)
        return tensor.tolist()

    def checkpoint_bytes(self) -> CheckpointBytes:
        self.reshard()  # gathered weights may be bf16, and are saved as float32
        moments = 2 * sum(map(size_of, self.parameters))
        return CheckpointBytes(sum(map(size_of, self._weights().values())), moments)

    def save(self, folder: Path, optimizer: torch.optim.Optimizer) -> Written:
        self.reshard()
        # peft reads an adapter from one file.
        stem, file_bytes = (STEM, sum(self.checkpoint_bytes())) if self.adapter else ("model", FILE_BYTES)
        weights = write_shards(self._weights(), folder, stem, file_bytes)
        moments = optimizer_tensors(optimizer, self._root)
        share = min(sum(map(size_of, moments.values())) // dist.get_world_size() + 1, FILE_BYTES)
        state = write_shards(moments, folder / RESUME, "optimizer", share)
        try:
            if dist.get_rank() == 0:
                self.policy.save_config_files(folder)
                if self.adapter:
                    self.adapter.write_config(folder)
        except OSError as error:
            return Written({}, str(error))
        return Written(weights.files | state.files, weights.error or state.error)

    def _weights(self) -> dict[str, Tensor]:
        return self.adapter.weights() if self.adapter else self._root.state_dict()


def is_large(policy: Policy) -> bool:
    """What tunes a large model costs a small one more than it gains."""
    return sum(weight.numel() for weight in policy.module.parameters()) > _LARGE_MODEL


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
