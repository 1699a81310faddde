"""A results file as it is read back, from this release or an earlier one."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from vla_rl.config.files import read_json, read_record
from vla_rl.errors import InputError

FORMAT_VERSION = 1
PACKAGES = ("vla-rl", "torch", "transformers", "timm", "gymnasium", "ray", "numpy")  # any other is a simulator
Share = Annotated[float, Field(ge=0, le=1)]


class Rate(BaseModel):
    success_rate: Share
    interval: tuple[Share, Share]
    successes: NonNegativeInt
    count: PositiveInt


class Task(Rate):
    task: int
    name: str


class Episode(BaseModel):
    task: int
    trial: int
    success: bool


class Absence(BaseModel):
    task: int
    trial: int
    reason: str


class Weights(BaseModel):
    step: int = 0
    path: str | None = None
    sha256: str | None = None


class Training(BaseModel):
    """How some weights were trained."""

    command: str  # train or sft
    settings: dict[str, Any]  # by dotted key
    digests: dict[str, str] = {}  # for the keys that name a file or a folder
    changes: list[dict[str, Any]] = []  # those that allow_changes let in
    step: int | None = None  # None for the weights that the run ended with
    best: bool = False  # its validations chose them
    picked_on_scored_scenes: bool = False  # they are from along the way, and the run showed their score
    on_scored_scenes: bool = False  # it trained on them, in this run or in the one that it started from


class Results(Rate):
    tasks: list[Task]
    episodes: Annotated[list[Episode], Field(min_length=1)]
    skipped: list[Absence] = []
    unplayed: list[Absence] = []
    training_scenes: Rate | None = None
    trained_tasks: Rate | None = None
    warnings: list[str] = []
    protocol: dict[str, Any]
    versions: dict[str, str]
    checkpoint: Weights
    trained_from: Weights | None = None
    training: Training | None = None
    is_earlier: bool = False  # its release did not name the protocol, and recorded less of it

    @property
    def task_names(self) -> dict[int, str]:
        return {task.task: task.name for task in self.tasks}

    @property
    def scenes(self) -> list[tuple[int, int]]:
        """Every (task, trial) that was to be played."""
        listed: list[Episode | Absence] = [*self.episodes, *self.skipped, *self.unplayed]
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
