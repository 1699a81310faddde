"""The half of a rank that plays episodes. On its own it serves a scripted expert, and imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from vla_rl.config.recipe import config_from
from vla_rl.learner.interface import RolloutResponse
from vla_rl.learner.rollout.loop import RolloutLoop
from vla_rl.learner.rollout.pool import EnvPool
from vla_rl.utils import activity

if TYPE_CHECKING:
    from vla_rl.episode import Busy
    from vla_rl.learner.interface import RolloutRequest
    from vla_rl.platforms import RobotPlatform

_MOST_THREADS = 8


class Started(NamedTuple):
    """What a rank has to tell the user once it has started."""

    settings: str  # those that it chose itself
    warning: str | None


class RolloutWorker:
    def __init__(self, index: int, settings: dict[str, Any], cores: int) -> None:
        self._index = index
        self._config = config_from(settings)
        # The number of threads decides the order of sums.
        self._cores = 1 if self._config.deterministic else min(cores, _MOST_THREADS)

    def start_without_policy(self, platform: RobotPlatform) -> None:
        self._stream = RolloutLoop(None, EnvPool(self._config, platform, self._index, gpu_uuid=""), self._config)

    def begin_rollout(self) -> None:
        activity.note("acting")
        self._stream.begin()

    def advance(self, request: RolloutRequest) -> RolloutResponse:
        return self._stream.follow(request)

    def end_rollout(self) -> Busy:
        return self._stream.take_busy_time()
