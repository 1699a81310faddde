"""What the driver's loops work with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.demonstrations.statistics import DatasetStatistics
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.loggers import Logger
from vla_rl.runtime.stopping import StopRequest
from vla_rl.storage.manifest import Manifest
from vla_rl.suite import Suite

if TYPE_CHECKING:
    from vla_rl.driver.ranks import Ranks


@dataclass(frozen=True)
class Job:
    config: Config  # with every default filled in
    suite: Suite
    checkpoint: Checkpoint  # the one that the run started from
    checkpoint_sha256: str
    folder: RunFolder
    ranks: Ranks
    logger: Logger
    warnings: list[str]  # why a score may mislead
    simulator_versions: dict[str, str]
    stop: StopRequest
    dataset: DatasetStatistics | None = None  # of demos.path
    resumed: Manifest | None = None  # of the checkpoint that the ranks have loaded, if it is the run's own
    restarts: int = 0
    from_scratch: bool = False  # its weights began at random, and not as the checkpoint's

    def log(self, metrics: dict[str, Any]) -> None:
        self.logger(metrics | {f"faults/{where}": count for where, count in self.count_faults().items()})

    def has_logged(self, step: int) -> bool:
        return any(row["step"] == step for row in self.folder.metrics.rows)

    def count_faults(self) -> dict[str, int]:
        """Those that the run has survived so far."""
        rows = self.folder.faults.rows
        return {where: sum(row.get("replaced") == where for row in rows) for where in ("simulator", "ranks")}
