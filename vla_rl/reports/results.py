"""results.json: a score, and all that stands behind it. Fields are written in the order of their definition."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from vla_rl.config.files import read_json, read_record
from vla_rl.errors import InputError
from vla_rl.runs.cost import Cost
from vla_rl.utils.disk import write_whole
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
    labels: dict[str, str] = {}
    trained: bool | None = None  # set if only some of the scored tasks were trained on
    horizon: int | None = None  # set if it is shorter than the protocol's max_steps
    original: tuple[str, int] | None = None  # the suite and index of the task that it is a shifted copy of


class GroupScore(SuccessRate):
    """The score of some tasks."""

    tasks_above_zero: Share | None = None  # the share of them with a success. Earlier releases did not record it


class Change(BaseModel):
    """From before training to after, on the episodes that both evaluations scored."""

    pairs: PositiveInt
    before: Share
    after: Share
    difference: float
    interval: tuple[float, float]
    gained: NonNegativeInt
    lost: NonNegativeInt
    p: Share
    forgetting: Share | None  # the share of the earlier successes that now fail, if there were any
    forgetting_interval: tuple[Share, Share] | None
    tasks_above_zero: tuple[Share, Share]  # before and after
    worse_tasks: list[int]  # significantly so, after Holm's correction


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


class Scores(GroupScore):
    tasks: list[Task]
    episodes: Annotated[list[Episode], Field(min_length=1)]
    skipped: list[Unscored] = []
    unplayed: list[Unscored] = []  # given up after faults
    trained_tasks: GroupScore | None = None
    unseen_tasks: GroupScore | None = None
    labels: dict[str, dict[str, GroupScore]] = {}  # by label, and then by its value
    mean_over_suites: SuccessRate | None = None
    shifts: "dict[str, Scores]" = {}  # the same scenes under each kind in shifts.eval
    since_start: dict[str, Change] = {}  # by the keys of `parts.split`
    training_scenes: "Scores | None" = None
    mean_success_rate: Share | None = None

    @property
    def task_names(self) -> dict[int, str]:
        return {task.task: task.name for task in self.tasks}

    @property
    def scenes(self) -> list[tuple[int, int]]:
        """Every (task, trial) that was to be run."""
        listed: list[Episode | Unscored] = [*self.episodes, *self.skipped, *self.unplayed]
        return [(episode.task, episode.trial) for episode in listed]

    @property
    def given_up(self) -> list[Unscored]:
        """`unplayed`, with that of the shifted scenes."""
        return [episode for scores in (self, *self.shifts.values()) for episode in scores.unplayed]


class Member(BaseModel):
    """One of the suites that an evaluation joined."""

    protocol: dict[str, Any]  # as an evaluation of that suite alone records it, without the policy's keys
    tasks: dict[int, tuple[int, str]]  # for each task's index in the evaluation, its index and name in this suite


class _Header(BaseModel):
    format_version: int = FORMAT_VERSION
    warnings: list[str] = []


class Results(Scores, _Header):
    faults: dict[str, int] = {}
    protocol: dict[str, Any]
    suites: list[Member] = []
    shift_settings: dict[str, Any] = {}  # those that decide the draws of `shifts`
    shifts_in_training: list[str] = []  # the kinds that vla-rl trained these weights under, in any run
    trained_on_scored_scenes: bool = False  # in any run. Training on a scored shifted copy of a task counts too
    picked_on_scored_scenes: bool = False  # these weights, or ones that they were trained from
    held_out_scenes: Scores | None = None  # only before training, as the baseline of later validations
    versions: dict[str, str]
    commit: str | None = None  # of the vla-rl that scored it
    cost: Cost | None = None  # of the run, up to this evaluation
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
    def horizons(self) -> dict[int, int | None]:
        return {task.task: task.horizon or self.protocol.get("max_steps") for task in self.tasks}


def read_results(file: Path) -> Results:
    try:
        results = read_record(file, Results, FORMAT_VERSION)
    except InputError:
        if not {"episodes", "format_version"} <= read_json(file).keys():
            raise InputError(f"{file} holds no evaluation. Name a run folder or its results.json.") from None
        raise
    for scores in (results, *results.shifts.values()):
        if len(set(scores.scenes)) < len(scores.scenes):
            raise InputError(f"{file} lists an episode twice. Copy it again.")
        if (len(scores.episodes), sum(e.success for e in scores.episodes)) != (scores.count, scores.successes):
            raise InputError(f"The episodes in {file} do not add up to its score. Copy it again.")
    return results
