"""What a run has cost, over all of its jobs."""

from collections.abc import Sequence

from pydantic import BaseModel

from vla_rl.runs.json_lines import Row

_TRAINING = ("time/rollout", "time/update", "time/loading")
HOUR = 3600


class JobRecord(BaseModel):
    """One start of a run's command. Nothing is known of the jobs of an earlier release."""

    commit: str | None = None  # of vla-rl
    device: str | None = None
    gpu: str | None = None  # its model, or several with commas between them
    ranks: int | None = None
    hours: float | None = None  # of wall time


class Cost(BaseModel):
    env_steps: int | None  # as in metrics.jsonl
    training_hours: float
    wall_hours: float | None
    gpu_hours: float | None
    jobs: list[JobRecord]

    @classmethod
    def of(cls, metrics: Sequence[Row], jobs: Sequence[JobRecord]) -> "Cost":
        hours = [(job.hours, job.ranks if job.device == "cuda" else 0) for job in jobs if job.hours is not None]
        is_known = len(hours) == len(jobs)
        return cls(
            env_steps=metrics[-1].get("env_steps"),
            training_hours=sum(map(training_hours, metrics)),
            wall_hours=sum(own for own, _ in hours) if is_known else None,
            gpu_hours=sum(own * (gpus or 0) for own, gpus in hours) if is_known else None,
            jobs=[JobRecord(**job.model_dump()) for job in jobs],  # so that unset fields are written too
        )


def training_hours(row: Row) -> float:
    """Of one line of metrics.jsonl. Unlike wall time, their sum does not depend on validations or interruptions."""
    return sum(row[key] for key in _TRAINING if isinstance(row.get(key), int | float)) / HOUR
