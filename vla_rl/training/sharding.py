"""A policy under FSDP2. One rank takes the same path as many, and the model does not know of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from vla_rl.errors import RunError
from vla_rl.platforms import Observation
from vla_rl.policy import DTYPES, Policy, cast
from vla_rl.resume.manifest import RESUME, Written
from vla_rl.runtime import activity
from vla_rl.training.shards import FILE_BYTES, optimizer_tensors, size_of, write_shards

_MOST_SKIPS = 5  # optimiser steps in a row


class ShardedPolicy:
    """Every method is a collective. Between `gather` and `reshard`, a rank can act on its own."""

    def __init__(self, policy: Policy, device: torch.device, precision: str) -> None:
        self.policy, self.device = policy, device
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
            # Weights stay float32: at RL's learning rates, most steps are too small to change a bf16 number.
            "mp_policy": MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False),
        }
        self._root: Any = policy.module
        self._units: list[Any] = [*policy.fsdp_units(), self._root]
        placed: set[torch.nn.Module] = set()
        for unit in self._units:  # one at a time, so that no rank holds the whole model in float32
            cast((module for module in unit.modules() if module not in placed), device, torch.float32)
            placed.update(unit.modules())
            fully_shard(unit, **options)
            activity.beat()
        self.parameters = [parameter for parameter in self._root.parameters() if parameter.requires_grad]
        # FSDP sets itself up in its first pass, which every rank must make. Its result fills idle passes.
        self.filler = policy.act([_blank_observation(policy)])[0]
        self._gathered = False
        self._skips = 0
        self.reshard()

    def gather(self) -> None:
        if not self._gathered:
            self._root.set_reshard_after_forward(False)
            with torch.no_grad():
                for unit in self._units:
                    unit.unshard()
            self._gathered = True

    def reshard(self) -> None:
        """Also needed after passes without gradients, which leave the root gathered and soon stale."""
        for unit in self._units:
            unit.reshard()
        self._root.set_reshard_after_forward(True)
        self._root.reset_iter_state()
        self._gathered = False

    def evaluate(self, records: Sequence[Any], temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
        return self.policy.evaluate(records, temperature)

    def step(self, optimizer: torch.optim.Optimizer, loss: float, max_grad_norm: float) -> float | None:
        """Clips the gradient and applies it. Returns its norm before clipping, or None if it was not finite.

        `loss` is that of all ranks, like the norm, so that they all skip the same steps.
        """
        norm: Any = torch.nn.utils.clip_grad_norm_(self.parameters, max_grad_norm, foreach=True)
        value = norm.full_tensor().item()
        finite = np.isfinite([loss, value]).all()
        if finite:
            optimizer.step()
        optimizer.zero_grad()
        self._skips = 0 if finite else self._skips + 1
        if self._skips == _MOST_SKIPS:
            raise RunError(
                f"The loss or the gradient was not finite in {_MOST_SKIPS} optimiser steps in a row (loss {loss}, norm "
                f"{value}). None of them was applied. Lower the learning rate, or set precision=float32."
            )
        return value if finite else None

    def reduce(self, values: Any, op: Any = dist.ReduceOp.SUM) -> list[float]:
        """A list of numbers, combined over the ranks."""
        tensor = torch.as_tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, op)
        return tensor.tolist()

    def checkpoint_bytes(self) -> int:
        """The weights, and Adam's two moments."""
        return sum(map(size_of, self._root.state_dict().values())) + 2 * sum(map(size_of, self.parameters))

    def save(self, folder: Path, optimizer: torch.optim.Optimizer) -> Written:
        self.reshard()
        weights = write_shards(self._root.state_dict(), folder, "model")
        moments = optimizer_tensors(optimizer, self._root)
        share = min(sum(map(size_of, moments.values())) // dist.get_world_size() + 1, FILE_BYTES)
        state = write_shards(moments, folder / RESUME, "optimizer", share)
        try:
            if dist.get_rank() == 0:
                self.policy.save_small_files(folder)
        except OSError as error:
            return Written({}, str(error))
        return Written(weights.files | state.files, weights.error or state.error)


def _blank_observation(policy: Policy) -> Observation:
    size = policy.platform.image_size
    images = np.zeros((len(policy.cameras), size, size, 3), np.uint8)
    return Observation(images, np.zeros(policy.platform.proprio_size), "")
