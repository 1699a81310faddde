"""The part of a rank that runs episodes. It imports no torch."""

import contextlib

from vla_rl.config.recipe import resolved_from
from vla_rl.episode import BusySeconds
from vla_rl.learner.interface import RankSetup, RolloutCalls, RolloutRequest, RolloutResponse
from vla_rl.learner.rollout.loop import RolloutLoop
from vla_rl.learner.rollout.pool import EnvPool
from vla_rl.utils import activity


class RolloutWorker(RolloutCalls):
    """On its own, it is a rank without a policy: the suite's scripted expert acts inside the env actors."""

    _loop: RolloutLoop

    def __init__(self, setup: RankSetup) -> None:
        self._setup, self._kind = setup, setup.kind
        self._config = resolved_from(setup.settings)
        self._cleanup = contextlib.ExitStack()
        if not self._kind.has_policy(self._config):
            self._loop = RolloutLoop(None, self._start_envs(gpu_uuid=""), self._config)

    def begin_rollout(self) -> None:
        activity.note("acting")
        self._loop.begin()

    def advance(self, request: RolloutRequest) -> RolloutResponse:
        return self._loop.advance(request)

    def end_rollout(self) -> BusySeconds:
        return self._loop.take_busy_time()

    def close(self) -> None:
        """Only a rank in the driver's process is closed. Any other ends with its process."""
        self._cleanup.close()

    def _start_envs(self, gpu_uuid: str) -> EnvPool:
        return self._cleanup.enter_context(contextlib.closing(EnvPool(self._config, self._setup, gpu_uuid)))
