"""results.json: a score, and all that stands behind it. Fields are written in the order of their definition."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from vla_rl.config.files import read_json, read_record, write_whole
from vla_rl.errors import InputError
from vla_rl.utils.statistics import wilson_interval

FORMAT_VERSION = 1
PACKAGES = ("vla-rl", "torch", "transformers", "timm", "gymnasium", "ray", "numpy")  # any other is a simulator
Share = Annotated[float, Field(ge=0, le=1)]


class SuccessRate(BaseModel):
    success_rate: Share
    interval: tuple[Share, Share]
    successes: NonNegativeInt
    count: PositiveInt

    @classmethod
    def of(cls, outcomes: Sequence[bool], **fields: Any) -> Self:
        successes, count = sum(outcomes), len(outcomes)
        interval = wilson_interval(successes, count)
        return cls(success_rate=successes / count, interval=interval, successes=successes, count=count, **fields)


class _TaskName(BaseModel):
    task: int
    name: str


class Task(SuccessRate, _TaskName):
    pass


class Episode(BaseModel):
    task: int
    trial: int
    success: bool
    steps: int | None = None


class Unscored(BaseModel):
    task: int
    trial: int
    reason: str


class Weights(BaseModel):
    """The weights that were scored. Those between two checkpoints have no path and no hash."""

    step: int = 0
    path: str | None = None
    sha256: str | None = None


class Origin(BaseModel):
    """The weights that training started from. For random ones, it names only the architecture."""

    path: str | None = None
    sha256: str | None = None
    architecture: str | None = None


class Training(BaseModel):
    """How some weights were trained."""

    command: str  # train or sft
    settings: dict[str, Any]  # by dotted key
    digests: dict[str, str] = {}  # for the keys that name a file or a folder
    changes: list[dict[str, Any]] = []  # those that allow_changes let in
    step: int | None = None  # None for the weights that the run ended with
    best: bool = False  # its validations chose them
    picked_on_scored_scenes: bool = False  # an intermediate checkpoint, whose score on those scenes the run showed
    on_scored_scenes: bool = False  # it trained on them, in this run or in the one that it started from


class Scores(SuccessRate):
    tasks: list[Task]
    episodes: Annotated[list[Episode], Field(min_length=1)]
    skipped: list[Unscored] = []
    unplayed: list[Unscored] = []  # given up after faults
    trained_tasks: SuccessRate | None = None
    unseen_tasks: SuccessRate | None = None
    training_scenes: "Scores | None" = None
    mean_success_rate: Share | None = None


class _Header(BaseModel):
    format_version: int = FORMAT_VERSION
    warnings: list[str] = []


class Results(Scores, _Header):
    faults: dict[str, int] = {}
    protocol: dict[str, Any]
    versions: dict[str, str]
    checkpoint: Weights
    training: Training | None = None
    trained_from: Origin | None = None
    is_earlier: bool = False  # its release did not name the protocol, and recorded less of it

    def write(self, file: Path) -> None:
        """Scores that were never set are left out."""
        complete = self.model_dump(include={"checkpoint", "training"})
        write_whole(file, json.dumps(self.model_dump(exclude_unset=True) | complete, indent=1) + "\n")

    @property
    def protocol_name(self) -> str:
        return str(self.protocol.get("name"))

    @property
    def departures(self) -> list[str]:
        return list(map(str, self.protocol["departures"]))

    @property
    def task_names(self) -> dict[int, str]:
        return {task.task: task.name for task in self.tasks}

    @property
    def scenes(self) -> list[tuple[int, int]]:
        """Every (task, trial) that was to be run."""
        listed: list[Episode | Unscored] = [*self.episodes, *self.skipped, *self.unplayed]
        return [(episode.task, episode.trial) for episode in listed]


def read_results(file: Path) -> Results:
    try:
        results = read_record(file, Results, FORMAT_VERSION)
    except InputError:
        if not {"episodes", "format_version"} <= read_json(file).keys():
            raise InputError(f"{file} holds no evaluation. Name a run folder or its results.json.") from None
        raise
    if len(set(results.scenes)) < len(results.scenes):
        raise InputError(f"{file} lists an episode twice. Copy it again.")
    if (len(results.episodes), sum(e.success for e in results.episodes)) != (results.count, results.successes):
        raise InputError(f"The episodes in {file} do not add up to its score. Copy it again.")
    return results
