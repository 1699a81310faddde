"""What a simulator plugin provides."""

import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import gymnasium
import numpy as np

from vla_rl.config import plugins
from vla_rl.config.mixing import MixSettings
from vla_rl.config.schema import Config, EnvSettings
from vla_rl.config.tasks import Groups, select
from vla_rl.errors import InputError
from vla_rl.jobs import JobKind
from vla_rl.platforms import RobotPlatform
from vla_rl.scene import Scene, Shift
from vla_rl.utils.checks import Check

Split = Literal["train", "validation"]
Scenes = Literal["train", "validation", "held_out"]  # scores come from "validation"; training monitors "held_out"
StepResult = tuple[dict[str, Any], float, bool, bool, dict[str, Any]]
AnyConfig = TypeVar("AnyConfig", bound=Config)
TRAINED_TASKS = "trained_tasks"  # key in a checkpoint's `trained_with`: the task names, if its run set train.tasks
GPU_UUID_VARIABLE = "VLA_RL_GPU_UUID"  # set in every env actor: its rank's GPU, or empty on the CPU
UNLIMITED = sys.maxsize


class Suite(ABC):
    """A list of tasks, and the envs that simulate them. Every process creates one, so import simulators in `make_env`.

    A new suite needs only part 1. docs/new-robot.md describes parts 1 and 2, and `vla-rl check` tests them.
    """

    # 1. Required.

    platform: RobotPlatform
    tasks: Sequence[str]
    default_max_steps: int  # the horizon, in actions

    @abstractmethod
    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env: ...

    # 2. Optional.

    settings_type: ClassVar[type[EnvSettings]] = EnvSettings  # the `env.*` keys
    envs_per_actor: int = 1  # a call to an actor costs about a millisecond, so fast envs share one
    actor_memory_gib: float = 1.0  # RAM of one env actor; it limits the default number of envs
    success_at_end: bool = False  # if true, an episode continues after a success, and only its last step counts
    rewards_progress: bool = False  # if true, its reward is the change in a score, so that waiting earns nothing
    chunk_stops_at_success: bool = False  # if false, `step_chunk` is used only after the env has terminated on success
    shift_kinds: tuple[str, ...] = ()  # those that `shifted` can apply
    title: str | None = None  # its column in the scores of a mix. Default: its name
    dataset: str | None = None  # the name of its statistics in a checkpoint that has several. Default: its name
    packages: tuple[str, ...] = ()  # distributions whose versions are recorded in results

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @property
    def grippers(self) -> Sequence[int]:
        """The action dimensions that drive a gripper, whether or not the platform converts them."""
        return self.platform.gripper_dims

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        """Must be the same in every run. By default, training uses the odd seeds and validation the even ones."""
        return Scene(2 * (trial * len(self.tasks) + task) + (split == "train"))

    def scene_count(self, split: Split) -> int | None:
        """Scenes per task, or None if there is no limit."""
        return self.settings.train_scenes if split == "train" else None

    def actor_environment(self) -> dict[str, str]:
        """Environment variables for the env actors."""
        return {}

    def expert(self, env: gymnasium.Env, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """For an env that was just reset, a function that returns the next action as (label, action to execute).

        Both have the gripper convention of this suite's `platform`.
        """
        raise NotImplementedError

    def task_labels(self, task: int) -> dict[str, str]:
        """Such as {"shift": "camera"}. Results also give a score for each value of each label."""
        return {}

    def shifted(self, scene: Scene, task: int, shift: Shift) -> Scene:
        """The same initial state, under this draw."""
        raise NotImplementedError

    # 3. Derived from parts 1 and 2, for callers.

    @property
    def max_steps(self) -> int:
        return self.settings.max_steps or self.default_max_steps

    @property
    def needs_own_process(self) -> bool:
        """Even with `in_process=true`, a graphics driver stays apart from the model: Triton crashes after Mesa."""
        return bool(self.settings.python or self.graphics_check("cpu", thorough=False))

    def select_tasks(self, chosen: Sequence[str] | None) -> list[int]:
        return list(range(len(self.tasks))) if chosen is None else select(self.tasks, chosen, self.task_groups)

    def task_groups(self) -> Groups:
        """The tasks that have each value of a label."""
        groups = defaultdict(list)
        for task in range(len(self.tasks)):
            for value in self.task_labels(task).values():
                groups[value].append(task)
        return groups

    @property
    def members(self) -> Sequence["Suite"]:
        """The single suites that it consists of. Only a `Mix` has several."""
        return [self]

    @property
    def short_name(self) -> str:
        """Its name in a mix."""
        return self.tasks[0] if self.settings.has_one_task else self.settings.suite.rpartition(":")[2]

    @property
    def dataset_name(self) -> str:
        return self.dataset or self.short_name

    def locate(self, task: int) -> tuple["Suite", int]:
        """The member that a task comes from, and its index there."""
        return self, task

    def qualified_name(self, task: int) -> str:
        """The task's name after that of the suite it comes from, as in tabletop/pick_red."""
        return f"{self.short_name}/{self.tasks[task]}"

    def config_of(self, member: "Suite", config: AnyConfig) -> AnyConfig:
        """The job's config as this member alone would have it. Its lists of tasks may be empty."""
        return config

    def ends_episode(self, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> bool:
        """Whether this env step is the last, ignoring the horizon. `succeeded` then gives the outcome."""
        return bool(terminated or truncated or (not self.success_at_end and succeeded(terminated, info)))

    # 4. Hooks of the built-in suites, which may change in any release. `Mix` overrides every one that takes a task.

    # Scenes and chunks.

    chunk_is_one_motion: bool = False  # if true, `step_chunk` differs from repeated `step`, so chunks are never split

    @property
    def spare_scenes(self) -> int:
        """Scenes per task that exist beyond the training pool. A custom `scene` may index a list, so it gets none."""
        return UNLIMITED if type(self).scene is Suite.scene and type(self).scene_count is Suite.scene_count else 0

    def held_out_scene(self, task: int, trial: int) -> Scene:
        """Neither trained on nor scored: first the spare scenes, then the training pool backwards from its end."""
        pool, spare = _training_pool(self), self.spare_scenes
        return self.scene("train", task, pool + trial if trial < spare else pool - 1 - (trial - spare))

    def horizon(self, task: int) -> int:
        """In actions. `max_steps` is the longest of any task."""
        return self.max_steps

    def original(self, task: int) -> tuple[str, int] | None:
        """For a benchmark's shifted copy of a task: the suite and the index of the unshifted one."""
        return None

    def trains_on_scored_scenes(self, trials: int) -> bool:
        """Whether training has the scored scenes with other frames or instructions. Equal scenes are found anyway."""
        return False

    @property
    def scores_fresh_scenes(self) -> bool:
        """Whether it is set to score other scenes than the benchmark's."""
        return False

    def trained_as(self, task: int) -> set[str]:
        """The names in a checkpoint's record that make this a trained task."""
        return {self.tasks[task], self.qualified_name(task)}

    def env_task(self, task: int) -> int:
        """The task whose env also runs this one. Tasks that differ only in their scenes can share a simulator."""
        return task

    def demonstration_scene(self, task: int, trial: int) -> Scene:
        return self.scene("train", task, trial)

    @property
    def expert_tasks(self) -> Sequence[int]:
        return () if type(self).expert is Suite.expert else range(len(self.tasks))

    def fit_trials(self, wanted: int) -> int:
        """The number of validation episodes per task, given `eval.trials`."""
        most = self.scene_count("validation")
        if most is not None and wanted > most:
            raise InputError(f"eval.trials={wanted}, but a task has {most} validation scenes. Set at most {most}.")
        return wanted

    # Setting up a job, and checking the machine.

    default_checkpoint: Path | None = None
    actor_gpu_gib: float = 0.0  # GPU memory that one env actor uses for rendering

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        """Named recipes, as dotted keys, for the suite that is registered as `name`."""
        return {name: {}}

    def defaults(self, device: str) -> dict[str, Any]:
        """Values for unset `env` keys that depend on the device."""
        return {}

    def download(self, config: Config) -> Path | None:
        """Downloads the job's assets, even on a machine that cannot run the envs."""
        return None

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        """Checks what the envs need, before any worker starts. Returns the `env` keys that it filled in."""
        return {}

    def prepare_scenes(self, config: Config, kind: JobKind) -> dict[str, Any]:
        """Like `prepare`, for slow work. It runs after all checks, and never in a dry run."""
        return {}

    def graphics_check(self, device: str, thorough: bool) -> Check | None:
        """A test of the envs' renderer: a quick one before every job, or a thorough one for `vla-rl doctor`."""
        return None

    def renderers_check(self, device: str, processes: int, thorough: bool) -> Check | None:
        """Like `graphics_check`, with as many parallel processes as one GPU has env actors."""
        return None

    @classmethod
    def installation_checks(cls) -> list[Check]:
        """What `vla-rl doctor` tests when it is given no recipe."""
        return []

    # Choosing settings from published protocols and from the checkpoint.

    saved_keys: tuple[str, ...] = ()  # `env` keys saved in a checkpoint, to warn when a later run changes them
    robot_keys: tuple[str, ...] = ()  # dotted keys that choose between robots that share one platform
    training_protocol: Mapping[str, Any] = {}  # the dotted keys that train.protocol=simplevla or rlinf sets

    def protocols(self) -> dict[str, dict[str, Any]]:
        """The evaluation protocols of published scores, by name, as dotted keys. The first is the benchmark's own.

        An `env` key that affects scoring and is not listed has its default, and the horizon is `default_max_steps`.
        """
        return {"default": {}}

    def protocol_of_family(self, name: str | None) -> str:
        """The default protocol for a checkpoint whose authors reported scores under the protocol `name`."""
        published = self.protocols()
        return name if name and name in published else next(iter(published))

    def choose_settings(self, suggested: dict[str, Any]) -> dict[str, Any]:
        """Values for dotted keys that the user left unset, given those of the protocol and the checkpoint."""
        return suggested

    def robot_of_policy(self, protocol: str | None, trained_with: dict[str, Any], demos: str | None) -> dict[str, Any]:
        """Values for `robot_keys`, from a checkpoint's protocol and saved settings, or the demonstrations' robot."""
        return {}

    def check_foreign_policy(self) -> None:
        """Raises if a setting would be a guess, for a checkpoint that has neither saved settings nor a protocol."""
        return None

    # Describing a score.

    def protocol(self, trials: int) -> dict[str, Any]:
        """What a reader needs in order to compare two scores, besides the horizon."""
        return {}

    def departures(self) -> list[str]:
        """Differences from every published protocol that no key shows, such as unscreened seeds."""
        return []

    def content(self) -> dict[str, str]:
        """Digests of simulator files that a user may have edited, by name. It must be quick and never raise."""
        return {}

    def warnings(self, trials: int) -> list[str]:
        """Reasons why a score may mislead."""
        return []


def suite_type(name: str) -> type[Suite]:
    return plugins.load_class("suite", name)


def open_suite(settings: EnvSettings) -> Suite:
    if isinstance(settings, MixSettings):
        from vla_rl.mix import Mix

        return Mix(settings, [open_suite(member) for member in settings.members()])
    suite = suite_type(settings.suite)(settings)
    for name, kind in (("platform", RobotPlatform), ("tasks", list | tuple), ("default_max_steps", int)):
        if not isinstance(getattr(suite, name, None), kind) or not getattr(suite, name):
            raise InputError(f"The suite {settings.suite} needs `{name}`, as {kind}. See docs/new-robot.md.")
    if not isinstance(suite.actor_memory_gib, int | float) or not 0 < suite.actor_memory_gib < 1024:
        raise InputError(f"The suite {settings.suite} needs `actor_memory_gib` as a number of GiB, such as 1.5.")
    return suite


def held_out_count(config: Config, suite: Suite) -> int:
    """Scenes per task on which training validates: the spare ones, or up to a fifth of all training scenes."""
    available = max(suite.spare_scenes, (_training_pool(suite) + suite.spare_scenes) // 5)
    return min(config.eval.trials, available) if config.eval.held_out else 0


def training_count(config: Config, suite: Suite) -> int:
    """Scenes per task that training and recording may use."""
    return _training_pool(suite) - max(held_out_count(config, suite) - suite.spare_scenes, 0)


def _training_pool(suite: Suite) -> int:
    return suite.scene_count("train") or suite.settings.train_scenes


def succeeded(terminated: bool, info: Mapping[str, Any]) -> Any:
    return info.get("success", info.get("is_success", terminated))


def instruction_of(task_name: str, info: Mapping[str, Any]) -> Any:
    return info.get("instruction", task_name.replace("_", " "))


def plays_chunks(env: gymnasium.Env) -> bool:
    """Whether the env has `step_chunk`. It is looked up on the class, so that a wrapper's `step` is never bypassed."""
    return hasattr(type(env), "step_chunk")


def checked_actions(actions: Any, size: int) -> np.ndarray:
    """A chunk as float64 [steps, size]. Given a NaN, MuJoCo would silently reset itself."""
    chunk = np.asarray(actions, dtype=np.float64)
    if chunk.ndim != 2 or chunk.shape[1] != size or not len(chunk):
        raise InputError(f"Expected one or more actions of {size} numbers each, got an array of shape {chunk.shape}.")
    if not np.isfinite(chunk).all():
        raise InputError("An action holds NaN or infinity. Check the policy's weights and statistics.")
    return chunk
