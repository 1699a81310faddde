"""What a simulator plugin provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np

from vla_rl.config import plugins
from vla_rl.config.schema import Config, EnvSettings
from vla_rl.errors import InputError, unknown
from vla_rl.jobs import JobKind
from vla_rl.platforms import RobotPlatform
from vla_rl.utils.checks import Check

Split = Literal["train", "validation"]
Scenes = Literal["train", "validation", "held_out"]  # the scored ones are "validation", and training watches "held_out"
StepResult = tuple[dict[str, Any], float, bool, bool, dict[str, Any]]
TRAINED_TASKS = "trained_tasks"  # in a checkpoint's `trained_with`: their names, if its run had train.tasks
GPU_UUID_VARIABLE = "VLA_RL_GPU_UUID"  # set in every env actor: its rank's card, or empty on the CPU


@dataclass(frozen=True)
class Scene:
    """The arguments of `env.reset` that fix an episode's start."""

    seed: int
    options: dict[str, Any] = field(default_factory=dict)

    def reset(self, env: gymnasium.Env) -> tuple[Any, dict[str, Any]]:
        return env.reset(seed=self.seed, options=self.options or None)


class Suite(ABC):
    """A list of tasks and the envs that play them. docs/new-robot.md has the contract, which `vla-rl check` tries.

    A suite is made in every process, so it should import its simulator only in `make_env`.
    """

    platform: RobotPlatform
    tasks: Sequence[str]
    default_max_steps: int
    settings_type: ClassVar[type[EnvSettings]] = EnvSettings  # the `env.*` keys
    default_checkpoint: Path | None = None
    envs_per_actor: int = 1  # a call to an actor costs about a millisecond, so light envs share one
    actor_memory_gib: float = 1.0  # of a process with that many envs; it bounds the default number of envs
    actor_gpu_gib: float = 0.0  # what such a process takes of its rank's GPU, to draw
    success_at_end: bool = False  # if so, an episode goes on after a success, and only its last step counts
    chunk_stops_at_success: bool = False  # if not, `step_chunk` is used only once the env has terminated at a success
    packages: tuple[str, ...] = ()  # distributions whose versions go into results
    saved_keys: tuple[str, ...] = ()  # `env` keys that a checkpoint remembers, to warn when a later run's differ
    robot_keys: tuple[str, ...] = ()  # dotted keys that choose between robots with one platform
    training_protocol_keys: ClassVar[tuple[str, ...]] = ()  # the dotted keys that `training_protocol` may give
    chunk_is_one_motion: bool = False  # if so, `step_chunk` differs from its steps, and is never split up

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @abstractmethod
    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env: ...

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        """The same scene in every run. By default training has the odd seeds and validation the even ones."""
        return Scene(2 * (trial * len(self.tasks) + task) + (split == "train"))

    def scene_count(self, split: Split) -> int | None:
        """Scenes a task, or None if there is no limit."""
        return self.settings.train_scenes if split == "train" else None

    def actor_environment(self) -> dict[str, str]:
        """Environment variables of the processes that run the envs."""
        return {}

    def expert(self, env: gymnasium.Env, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """For a freshly reset env, a function that gives the next action as (label, action to execute)."""
        raise NotImplementedError

    # The hooks from here on serve the built-in suites, and are not public.

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        """Named recipes, as dotted keys, for the suite that is registered as `name`."""
        return {name: {}}

    def defaults(self, device: str) -> dict[str, Any]:
        """Values for unset `env` keys that depend on the device."""
        return {}

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        """Checks what the envs need, before any worker starts. Returns the `env` keys that it filled in."""
        return {}

    def prepare_scenes(self, config: Config, kind: JobKind) -> dict[str, Any]:
        """Slow work on the scenes, after every check and never in a dry run. Returns the `env` keys that it filled."""
        return {}

    def graphics_check(self, device: str, thorough: bool) -> Check | None:
        """Tries the way in which the envs draw: before every job, or thoroughly for the doctor."""
        return None

    def renderers_check(self, device: str, processes: int, thorough: bool) -> Check | None:
        """Like `graphics_check`, with as many processes at once as the env actors of one GPU."""
        return None

    @classmethod
    def installation_checks(cls) -> list[Check]:
        """What the doctor tries when it is given no recipe."""
        return []

    def download(self) -> Path | None:
        """Fetches what can be fetched, even on a machine that cannot run the envs."""
        return None

    def fit_trials(self, wanted: int) -> int:
        """The validation episodes to play of each task."""
        most = self.scene_count("validation")
        if most is not None and wanted > most:
            raise InputError(f"eval.trials={wanted}, but a task has {most} validation scenes. Set at most {most}.")
        return wanted

    def protocols(self) -> dict[str, dict[str, Any]]:
        """The evaluation protocols of published scores, by name, as dotted keys. The first is the benchmark's own.

        An `env` key that affects scoring and is not listed has its default, and the horizon is `default_max_steps`.
        """
        return {"default": {}}

    def protocol_of_family(self, name: str | None) -> str:
        """The default for a checkpoint whose family's scores follow the protocol `name`."""
        published = self.protocols()
        return name if name and name in published else next(iter(published))

    def departures(self, trials: int) -> list[str]:
        """How an evaluation differs from every published protocol in what no key shows, such as unscreened seeds."""
        return []

    def training_protocol(self, name: str) -> dict[str, Any]:
        """The dotted keys with which the peer that `train.protocol` names trains on this suite."""
        return {}

    def choose_settings(self, suggested: dict[str, Any]) -> dict[str, Any]:
        """Values for dotted keys that the user left unset, given those of the protocols and the checkpoint."""
        return suggested

    def robot_of_policy(self, protocol: str | None, trained_with: dict[str, Any], demos: str | None) -> dict[str, Any]:
        """The `robot_keys` that something states, given a checkpoint's protocol and record, and `Survey.robot`."""
        return {}

    def check_foreign_policy(self) -> None:
        """Raises if a setting would be a guess, for a checkpoint that has neither a record nor a protocol here."""
        return None

    def held_out_scene(self, task: int, trial: int) -> Scene:
        """One that is neither trained on nor scored: after the training pool, or else from its end."""
        pool = self._training_pool
        return self.scene("train", task, pool + trial if self._has_endless_scenes else pool - 1 - trial)

    def held_out_count(self, wanted: int) -> int:
        """Held-out scenes per task, given `eval.trials`."""
        return wanted if self._has_endless_scenes else min(wanted, self._training_pool // 5)

    def training_count(self, held_out: int) -> int:
        """Scenes per task that are left for training, once so many are held out."""
        return self._training_pool - (0 if self._has_endless_scenes else held_out)

    @property
    def _training_pool(self) -> int:
        return self.scene_count("train") or self.settings.train_scenes

    @property
    def _has_endless_scenes(self) -> bool:
        """Whether `scene` takes training trials beyond the pool. A user's own `scene` may read them from a list."""
        return type(self).scene is Suite.scene and type(self).scene_count is Suite.scene_count

    def protocol(self, trials: int) -> dict[str, Any]:
        """What a reader needs to know to compare two scores, beyond the horizon."""
        return {}

    def content(self) -> dict[str, str]:
        """Digests of the simulator's own files that a user may have edited, by name. Quick, and it never raises."""
        return {}

    def warnings(self, trials: int) -> list[str]:
        """Why a score may mislead."""
        return []

    def demonstration_scene(self, task: int, trial: int) -> Scene:
        return self.scene("train", task, trial)

    def screen_seeds(self, split: Split, first: int | None, count: int, workers: int, output: Path) -> None:
        raise InputError(f"{self.settings.suite} has no seeds to screen. `vla-rl seeds` is for the robotwin2 recipes.")

    def ends_episode(self, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> bool:
        """Apart from the horizon. The episode's outcome is `succeeded` at that step."""
        return bool(terminated or truncated or (not self.success_at_end and succeeded(terminated, info)))

    @property
    def needs_own_process(self) -> bool:
        """Even with `in_process=true`, a graphics driver stays apart from the model: Triton crashes after Mesa."""
        return bool(self.settings.python or self.graphics_check("cpu", thorough=False))

    @property
    def expert_tasks(self) -> Sequence[int]:
        return () if type(self).expert is Suite.expert else range(len(self.tasks))

    @property
    def max_steps(self) -> int:
        return self.settings.max_steps or self.default_max_steps

    def select_tasks(self, chosen: Sequence[str] | None) -> list[int]:
        if chosen is None:
            return list(range(len(self.tasks)))
        return sorted({task_index(self.tasks, task) for task in chosen})


def suite_type(name: str) -> type[Suite]:
    return plugins.load_class("suite", name)


def open_suite(settings: EnvSettings) -> Suite:
    suite = suite_type(settings.suite)(settings)
    for name, kind in (("platform", RobotPlatform), ("tasks", list | tuple), ("default_max_steps", int)):
        if not isinstance(getattr(suite, name, None), kind) or not getattr(suite, name):
            raise InputError(f"The suite {settings.suite} needs `{name}`, as {kind}. See docs/new-robot.md.")
    if not isinstance(suite.actor_memory_gib, int | float) or not 0 < suite.actor_memory_gib < 1024:
        raise InputError(f"The suite {settings.suite} needs `actor_memory_gib` as a number of GiB, such as 1.5.")
    return suite


def held_out_count(config: Config, suite: Suite) -> int:
    """Scenes per task on which training validates."""
    return suite.held_out_count(config.eval.trials) if config.eval.held_out else 0


def training_count(config: Config, suite: Suite) -> int:
    """Scenes per task that training and recording may use."""
    return suite.training_count(held_out_count(config, suite))


def succeeded(terminated: bool, info: Mapping[str, Any]) -> Any:
    return info.get("success", info.get("is_success", terminated))


def instruction_of(task_name: str, info: Mapping[str, Any]) -> Any:
    return info.get("instruction", task_name.replace("_", " "))


def plays_chunks(env: gymnasium.Env) -> bool:
    """Looked up on the class, so that a wrapper's own `step` is never bypassed."""
    return hasattr(type(env), "step_chunk")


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
