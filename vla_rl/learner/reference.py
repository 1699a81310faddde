"""The reference policy of the KL term: the one that the run began from."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from vla_rl.checkpoint import Checkpoint
from vla_rl.learner.fsdp import Shards
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.policy import Policy
from vla_rl.utils import activity


class Reference:
    """Under LoRA it is the trained model with its adapter switched off. Otherwise it is a frozen copy."""

    def __init__(self, sharded: ShardedPolicy, first: Checkpoint, seed: int) -> None:
        self._sharded = sharded
        if sharded.adapter:
            return
        activity.note("loading the reference model")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # a part with random weights must start as the policy's did
            policy = first.load()
        policy.module.requires_grad_(False)
        policy.compute_device = sharded.device
        as_stored = MixedPrecisionPolicy(cast_forward_inputs=False)
        shared = policy.frozen_modules()  # they never change, so one copy serves both models
        for own, trained in zip(shared, sharded.policy.frozen_modules(), strict=True):
            own.load_state_dict(trained.state_dict(), assign=True)
        ignored = {weight for module in shared for weight in module.parameters()}
        self._copy = Shards(
            policy,
            lambda _: sharded.policy.dtype,
            shared,
            mesh=sharded.mesh,
            mp_policy=as_stored,
            ignored_params=ignored,
        )

    @contextlib.contextmanager
    def gathered(self) -> Iterator[Policy]:
        """A collective. Within it, each rank may make any number of passes."""
        if self._sharded.adapter:
            self._sharded.gather()
            with self._sharded.adapter.switched_off():  # modules that the base lacked keep their trained weights
                yield self._sharded.policy
            return
        self._sharded.reshard()  # the copy takes the memory of the gathered weights
        self._copy.gather()
        yield self._copy.policy
        self._copy.reshard()
