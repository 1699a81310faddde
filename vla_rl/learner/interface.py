"""What the driver and a rank say to each other. It imports no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from vla_rl.episode import EpisodeSpec, Outcome
from vla_rl.utils.failures import Failure

UPDATING = "updating the weights"  # a rank's phase


class RolloutRequest(NamedTuple):
    """What the driver tells a rank."""

    start: Sequence[EpisodeSpec] = ()
    forget: Sequence[int] = ()
    give_back: int = 0  # episodes from its queue, for ranks whose envs are idle


class RolloutResponse(NamedTuple):
    """A rank's answer to an errand."""

    outcomes: list[Outcome]
    faults: list[Failure]
    given_back: list[EpisodeSpec]


class UpdateProgress(NamedTuple):
    done: float  # of the work, from 0 to 1
    weights_changed: bool  # the ranks no longer hold the last finished step
    metrics: dict[str, float] | None = None  # once it has ended
