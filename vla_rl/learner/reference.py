"""The policy that the KL term keeps the trained one near: the one that the run began from."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import ResolvedConfig
from vla_rl.learner.fsdp import Shards
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.policy import DTYPES, Policy
from vla_rl.utils import activity


class Reference:
    """With an adapter it is the trained model with that switched off, and otherwise a frozen copy."""

    def __init__(self, sharded: ShardedPolicy, config: ResolvedConfig, first: Checkpoint) -> None:
        self._sharded = sharded
        self._copy = None if sharded.adapter else _frozen_copy(first, sharded, config)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[Policy]:
        """A collective. Within it, a rank makes as many passes as it likes."""
        if self._copy is None:
            assert self._sharded.adapter
            self._sharded.gather()
            with self._sharded.adapter.switched_off():  # modules that the base lacked keep their trained weights
                yield self._sharded.policy
            return
        policy, shards = self._copy
        self._sharded.reshard()  # the copy takes the room of the trained weights
        shards.gather()
        yield policy
        shards.reshard()


def _frozen_copy(first: Checkpoint, like: ShardedPolicy, config: ResolvedConfig) -> tuple[Policy, Shards]:
    activity.note("loading the reference model")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)  # a part that starts at random must start as the policy's did
        policy = first.load()
    policy.module.requires_grad_(False)
    dtype, as_stored = DTYPES[config.precision], MixedPrecisionPolicy(cast_forward_inputs=False)
    return policy, Shards(policy, like.device, lambda _: dtype, mesh=like.mesh, mp_policy=as_stored)
