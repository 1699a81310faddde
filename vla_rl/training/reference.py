"""The policy that the KL term keeps the trained one near: the one that the run began from."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.policy import DTYPES, Policy
from vla_rl.rollout.records import recall
from vla_rl.runtime import activity
from vla_rl.training.sharding import ShardedPolicy, shard


class Reference:
    """With an adapter it is the trained model with that switched off, and otherwise a frozen copy."""

    def __init__(self, sharded: ShardedPolicy, config: Config, first: Checkpoint) -> None:
        self._sharded = sharded
        self._temperature = config.rollout.temperature
        self._copy = None if sharded.has_adapter else _frozen_copy(first, sharded.device, config)

    @torch.no_grad()
    def logprobs(self, micro_batches: Sequence[Sequence[Any]]) -> list[Tensor]:
        """Of each list of records. A collective: every rank must bring as many lists."""
        if self._copy is None:
            with self._sharded.without_adapter():
                logprobs = [self._evaluate(self._sharded, records) for records in micro_batches]
                self._sharded.reshard()
            return logprobs
        logprobs = [self._evaluate(self._copy, recall(records)) for records in micro_batches]
        root: Any = self._copy.module
        root.reshard()
        root.reset_iter_state()
        return logprobs

    def _evaluate(self, model: Policy | ShardedPolicy, records: Sequence[Any]) -> Tensor:
        activity.beat()
        return model.evaluate(records, self._temperature)[0]


def _frozen_copy(first: Checkpoint, device: torch.device, config: Config) -> Policy:
    assert config.precision
    activity.note("loading the reference model")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)  # a part that starts at random must start as the policy's did
        policy = first.load()
    policy.module.requires_grad_(False)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    dtype = DTYPES[config.precision]
    shard(policy, device, lambda _: dtype, mesh=mesh, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
    return policy
