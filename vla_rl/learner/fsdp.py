"""FSDP2 on a policy's module, with weights that can be gathered once for many passes."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from vla_rl.errors import RunError
from vla_rl.policy import Policy, cast
from vla_rl.sampling import Sampling
from vla_rl.utils import activity

COLLECTIVE_TIMEOUT = timedelta(days=7)  # the driver watches for hangs, and can tell whose they are


class Shards:
    """Between `gather` and `reshard`, FSDP's hooks are off, and a rank's passes need no other rank."""

    def __init__(
        self,
        policy: Policy,
        stored_as: Callable[[nn.Module], torch.dtype],
        shared: Sequence[nn.Module] = (),
        **options: Any,
    ) -> None:
        """The weights of the `shared` modules are on the device already. `options` are those of `fully_shard`."""
        self.policy, self.device = policy, policy.device
        self._units: list[Any] = [*policy.fsdp_units(), policy.module]
        self._gathered = False
        placed = {inner for module in shared for inner in module.modules()}
        for unit in self._units:  # one at a time, so that no rank holds the whole model
            for module in unit.modules():
                if module not in placed:
                    cast([module], self.device, stored_as(module))
            placed.update(unit.modules())
            self._shard(unit, options)
            activity.beat()
        # FSDP sets itself up in its first pass, which every rank must make. The decision is kept for a rank that
        # must join a collective pass and has no chunk left.
        [self.filler] = policy.decide([policy.blank_observation()], sampling=Sampling())
        self.reshard()

    def gather(self) -> None:
        if not self._gathered:
            with torch.no_grad():
                for unit in self._units:
                    unit.unshard()
            self._gathered = True

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()
        self._gathered = False

    def _shard(self, unit: nn.Module, options: dict[str, Any]) -> None:
        """torch has no switch for FSDP's hooks, so each is wrapped in one."""
        tables = (unit._forward_pre_hooks, unit._forward_hooks)
        before = [set(hooks) for hooks in tables]
        fully_shard(unit, **options)
        for hooks, others in zip(tables, before, strict=True):
            if len(added := set(hooks) - others) != 1:
                raise RunError(
                    f"FSDP in torch {torch.__version__} does not hook into a module as vla-rl expects. "
                    "Install one of the versions in docs/install.md."
                )
            [key] = added
            hooks[key] = functools.partial(self._unless_gathered, hooks[key])

    def _unless_gathered(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._gathered else hook(*arguments)


def make_mesh(device: torch.device, group: int) -> DeviceMesh:
    """Neighbouring ranks form a shard group, so that its traffic can stay within a node."""
    if (world := dist.get_world_size()) == group:
        assert dist.group.WORLD
        return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("shard",))
    ranks = torch.arange(world).view(-1, group)
    # The groups that a mesh makes for itself would have NCCL's timeout of ten minutes.
    groups: Any = [dist.new_subgroups_by_enumeration(rows.tolist(), COLLECTIVE_TIMEOUT)[0] for rows in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))
