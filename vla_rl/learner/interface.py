"""The calls that the driver makes to a rank, and their messages. It imports no torch, so the driver can name them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vla_rl.algorithms.batch import Minibatch
from vla_rl.demonstrations.base import Demonstrations
from vla_rl.demonstrations.statistics import DatasetStatistics
from vla_rl.episode import BusySeconds, EpisodeSpec, Outcome
from vla_rl.jobs import JobKind
from vla_rl.platforms import RobotPlatform
from vla_rl.preprocessing import Preprocessor
from vla_rl.runs.retention import CheckpointBytes
from vla_rl.storage.manifest import Written
from vla_rl.utils.failures import Failure

UPDATING = "updating the weights"  # a rank's phase
Store = Path | tuple[str, int] | None  # the ranks' rendezvous: a file, a host and port, or None in the driver


class RankSetup(NamedTuple):
    rank: int
    kind: JobKind
    settings: dict[str, Any]  # the resolved config, as dotted keys
    platform: RobotPlatform
    preprocessor: Preprocessor
    cores: int
    env_nodes: Sequence[str] = ()  # for its env actors, if they do not run beside it


class StartingWeights(NamedTuple):
    first: Path  # the checkpoint that the run began from
    statistics: dict[str, Any] | None  # those that replace its own
    latest: Path | None  # the run's own checkpoint, if it has saved one


class Started(NamedTuple):
    """What a rank has to tell the user once it has started."""

    settings: str  # those that it chose itself
    warning: str | None
    gpu: str | None  # its model, which the driver cannot ask CUDA for


class RolloutRequest(NamedTuple):
    start: Sequence[EpisodeSpec] = ()
    forget: Sequence[int] = ()  # finished episodes that will not be learnt from
    give_back: int = 0  # queued episodes to return, for ranks whose envs are idle


class RolloutResponse(NamedTuple):
    outcomes: list[Outcome]
    faults: list[Failure]
    given_back: list[EpisodeSpec]


class UpdateProgress(NamedTuple):
    done: float  # of the work, from 0 to 1
    weights_changed: bool  # the ranks no longer hold the weights of the last finished training step
    metrics: dict[str, float] | None = None  # once it has ended


class SftStep(NamedTuple):
    loss: float | None  # None if the optimiser step was skipped
    waited: float  # seconds, for the batch
    micro_batch: int  # its size afterwards


class RolloutCalls(Protocol):
    """Every rank has these."""

    def begin_rollout(self) -> None: ...

    def advance(self, request: RolloutRequest) -> RolloutResponse:
        """Runs episodes until it has something to report. The envs keep working between calls."""

    def end_rollout(self) -> BusySeconds: ...


class PolicyCalls(RolloutCalls, Protocol):
    def start(self, weights: StartingWeights, store: Store, ranks_per_node: int) -> Started:
        """Loads the policy. Ranks that learn also connect through `store`, and shard it."""

    def load_value_head(self, checkpoint: Path) -> None:
        """From then on timelines have values, if PPO saved this checkpoint."""


class TrainingCalls(PolicyCalls, Protocol):
    def host_store(self) -> Store:
        """Rank 0 opens a TCP store, and returns its address."""

    def size_micro_batch(self) -> int: ...

    def checkpoint_bytes(self) -> CheckpointBytes: ...

    def save(self, folder: Path) -> Written: ...


class RLCalls(TrainingCalls, Protocol):
    def estimate_values(self, truncated: set[int]) -> dict[int, np.ndarray]:
        """The critic's values for this rank's episodes, by id. Only a `truncated` one has a value after its end."""

    def begin_update(self, minibatches: Sequence[Minibatch], steps_done: int) -> None:
        """Each minibatch has the episodes of all ranks."""

    def continue_update(self, passes: int) -> UpdateProgress:
        """Makes at most that many micro-batch passes."""

    def drop_update(self) -> None: ...


class SftCalls(TrainingCalls, Protocol):
    def open_demonstrations(self, open_data: Callable[[], Demonstrations], dataset: DatasetStatistics) -> None: ...

    def imitate(self, step: int) -> SftStep: ...

    def held_out_loss(self) -> float | None: ...
