"""What a simulator plugin provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np

from vla_rl import plugins
from vla_rl.config.schema import EnvSettings
from vla_rl.errors import InputError, unknown
from vla_rl.platforms import RobotPlatform

Split = Literal["train", "validation"]
StepResult = tuple[dict[str, Any], float, bool, bool, dict[str, Any]]
GPU_UUID_VARIABLE = "VLA_RL_GPU_UUID"  # set in every env actor: its rank's card, or empty on the CPU


@dataclass(frozen=True)
class Scene:
    """The arguments of `env.reset` that fix an episode's start."""

    seed: int
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EpisodeSpec:
    """All that decides an episode, apart from the weights."""

    id: int  # unique within a rollout; also the episode's place in the batch
    split: Split
    task: int
    trial: int
    sample_seed: tuple[int, ...] | None = None  # None acts greedily
    video: Path | None = None  # where to film it; the outcome and ".mp4" are appended


class Suite(ABC):
    """A list of tasks and the envs that play them. Making one is cheap, and imports no simulator.

    An env observes `{"images": {camera: upright uint8}, "proprio": ...}`. Its `info` has "instruction" after a
    reset and "success" after a step (else `terminated` means success). If it has `step_chunk(actions)`, which
    returns what `step` does with `info["steps"]` added, that is used to draw once a chunk.
    """

    settings_type: ClassVar[type[EnvSettings]] = EnvSettings  # the `env.*` keys
    platform: RobotPlatform
    tasks: Sequence[str]
    default_max_steps: int
    default_checkpoint: Path | None = None
    envs_per_actor: int = 1  # a call to an actor costs about a millisecond, so light envs share one
    packages: tuple[str, ...] = ()  # distributions whose versions go into results

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @abstractmethod
    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env: ...

    @abstractmethod
    def scene(self, split: Split, task: int, trial: int) -> Scene:
        """The same scene in every run."""

    def scene_count(self, split: Split) -> int | None:
        """Scenes a task, or None if there is no limit."""
        return self.settings.train_scenes if split == "train" else None

    def prepare(self) -> dict[str, Any]:
        """Checks and fetches what the envs need, before any worker starts. Returns the settings that it filled in."""
        return {}

    def actor_environment(self) -> dict[str, str]:
        """Environment variables of the processes that run the envs."""
        return {}

    def protocol(self) -> dict[str, Any]:
        """What a reader needs to know to compare two scores, beyond the horizon."""
        return {}

    def expert(self, env: gymnasium.Env, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """For a freshly reset env, a function that gives the next action as (label, action to execute)."""
        raise NotImplementedError

    @property
    def has_expert(self) -> bool:
        return type(self).expert is not Suite.expert

    def demonstration_scene(self, task: int, trial: int) -> Scene:
        return self.scene("train", task, trial)

    @property
    def max_steps(self) -> int:
        return self.settings.max_steps or self.default_max_steps

    def select_tasks(self, chosen: Sequence[str] | None) -> list[int]:
        if chosen is None:
            return list(range(len(self.tasks)))
        return sorted({task_index(self.tasks, task) for task in chosen})


def open_suite(settings: EnvSettings) -> Suite:
    return plugins.load("suite", settings.suite)(settings)


def task_index(tasks: Sequence[str], task: int | str) -> int:
    """A task's place in `tasks`, given its index or its name."""
    if task in tasks:
        return tasks.index(task)
    if not str(task).removeprefix("-").isdecimal():
        raise unknown("task", task, tasks)
    if not 0 <= int(task) < len(tasks):
        raise InputError(f"There is no task {task}. The suite has {len(tasks)} tasks, numbered 0 to {len(tasks) - 1}.")
    return int(task)


def checked_actions(actions: Any, size: int) -> np.ndarray:
    """A chunk as float64 [steps, size]. MuJoCo would answer a NaN by resetting itself without a word."""
    chunk = np.asarray(actions, dtype=np.float64)
    if chunk.ndim != 2 or chunk.shape[1] != size or not len(chunk):
        raise InputError(f"Expected one or more actions of {size} numbers each, got an array of shape {chunk.shape}.")
    if not np.isfinite(chunk).all():
        raise InputError("An action holds NaN or infinity. Check the policy's weights and statistics.")
    return chunk
