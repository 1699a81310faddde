"""A job: the loop that the driver runs for one command, and what that loop works with."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vla_rl.checkpoint import Checkpoint
from vla_rl.driver.ranks import Ranks
from vla_rl.jobs import JobKind
from vla_rl.learner.interface import StartingWeights
from vla_rl.preflight.plan import Plan
from vla_rl.reports.results import Weights
from vla_rl.runs.claim import Claim
from vla_rl.runs.loggers import Logger
from vla_rl.runtime.stopping import StopRequest
from vla_rl.suite import open_suite


@dataclass
class Job(ABC):
    kind: ClassVar[JobKind]
    flags: ClassVar[tuple[str, ...]] = ()  # of its command, if they change the results

    plan: Plan
    claim: Claim
    ranks: Ranks
    logger: Logger
    stop: StopRequest
    simulator_versions: dict[str, str]
    warnings: list[str]  # why a score may mislead
    restarts: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.config, self.suite, self.folder = self.plan.config, open_suite(self.plan.config.env), self.claim.folder
        self.resumed = self.claim.resumed  # the manifest of the run's own checkpoint, if the ranks load one

    @classmethod
    def command(cls) -> str:
        return " ".join((cls.kind.name, *cls.flags))

    @abstractmethod
    def run(self) -> None:
        """Resumes from `resumed`. It is called again after each restart of the ranks."""

    def start_ranks(self) -> None:
        start, latest = self.plan.checkpoint, self.folder.checkpoint(self.resumed.step) if self.resumed else None
        gpus = self.ranks.start(StartingWeights(start.folder, start.new_statistics, latest) if start else None)
        self.claim.note_gpus(gpus)

    def saved_work(self) -> object:
        """It changes whenever there is more that a restart would keep."""
        return self.folder.latest_checkpoint(), len(self.folder.recorded.rows)

    @property
    def saved_progress(self) -> dict[str, Any]:
        return self.resumed.progress if self.resumed else {}

    def log(self, metrics: dict[str, Any]) -> None:
        self.folder.follow_move()
        self.claim.note_checkpoint()
        self.claim.note_time()
        self.logger(metrics | {f"faults/{where}": count for where, count in self.count_faults().items()})

    def has_logged(self, step: int) -> bool:
        return any(row["step"] == step for row in self.folder.metrics.rows)

    def count_faults(self) -> dict[str, int]:
        """Those that the run has survived so far."""
        rows = self.folder.faults.rows
        return {where: sum(row.get("replaced") == where for row in rows) for where in ("simulator", "ranks")}


class PolicyJob(Job):
    """Only `collect` can run without a policy."""

    @property
    def checkpoint(self) -> Checkpoint:
        """The one that the run started from."""
        if self.plan.checkpoint is None:
            raise TypeError(f"A {self.kind.name} job was planned without a policy.")
        return self.plan.checkpoint

    @property
    def checkpoint_sha256(self) -> str:
        return self.claim.record.start_sha256

    @property
    def initial_weights(self) -> Weights:
        return Weights(path=self.config.model.path, sha256=self.checkpoint_sha256)
