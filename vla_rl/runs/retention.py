"""Which checkpoints a run keeps, and the disk that they take."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from vla_rl.runs.json_lines import Row

DEFAULT_BUDGET = 256_000_000_000  # bytes. A user's quota cannot be read, so free disk space is not a safe limit


class CheckpointBytes(NamedTuple):
    weights: int
    optimizer: int  # only the latest checkpoint keeps this

    def peak(self, kept: int) -> int:
        """Includes the best checkpoint and one being written, since older ones are deleted only afterwards."""
        return (kept + 2) * self.weights + 2 * self.optimizer

    def default_keep(self, free: float = math.inf) -> int:
        """As many as fit. It does not depend on the run's length, since a run can be extended."""
        return max(int((min(free, DEFAULT_BUDGET) - self.peak(0)) // self.weights), 1)


def count_saves(every: int, steps: int) -> int:
    return math.ceil(steps / every) if every else 1


def best_step(metrics: Sequence[Row], among: Container[int] | None = None) -> int | None:
    """The trained step with the highest validation score, the later one in a tie.

    Held-out scenes decide if the run has any. Tasks that it does not train on are ignored.
    """
    rows = [row for row in metrics if row["step"] and "eval/success_rate" in row]
    rows = [row for row in rows if row.get("eval/held_out")] or rows
    scores = [
        (row.get("eval/trained_tasks_success_rate", row["eval/success_rate"]), row["step"])
        for row in rows
        if among is None or row["step"] in among
    ]
    return max(scores)[1] if scores else None


def last_good_step(metrics: Sequence[Row], among: Iterable[int]) -> int | None:
    """The latest of these steps whose weights, or later ones, have been seen to succeed."""
    validated = [row["step"] for row in metrics if row.get("eval/success_rate") or row.get("test/success_rate")]
    sampled = [row["step"] - 1 for row in metrics if row.get("rollout/success_rate")]  # before that step's update
    return max((step for step in among if step <= max(validated + sampled, default=0)), default=None)
