"""The suites `maniskill` (a Panda) and `simpler_bridge` (a WidowX), as the core sees them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
import yaml

from vla_rl.config.schema import Config
from vla_rl.errors import InputError, MachineError, require_extra, unknown
from vla_rl.jobs import JobKind
from vla_rl.platforms import SIMPLER_BRIDGE, RobotPlatform
from vla_rl.storage.digests import digest_of, digest_path
from vla_rl.suite import UNLIMITED, Scene, Split, Suite
from vla_rl.utils.checks import Check

from .. import vulkan
from . import assets, expert
from .env import ManiSkillEnv
from .settings import ACTION_SIZES, BridgeSettings, ManiSkillSettings, PandaSettings
from .tasks import BRIDGE_TASKS, BRIDGE_TRIALS, PANDA_TASKS, TASKS, Task, horizons_in_file, words_of
from .upstream import SIM_BACKEND

_PROBES, _DOCS = f"{__package__}.probes", "See docs/maniskill.md."
_PPO = {"with_ppo": "ppo_oft"}
_FIRST_HELD_OUT_SEED = 1_000_000_000
PANDA = RobotPlatform(
    name="maniskill",
    action_size=7,
    chunk_length=8,
    proprio_size=19,
    cameras=["base_camera", "hand_camera"],
    gripper_dims=[6],
    gripper_open=1,
    gripper_closed=-1,
)


class ManiSkillSuite(Suite):
    settings: ManiSkillSettings
    built_in: ClassVar[dict[str, Task]]
    robot_assets: ClassVar[tuple[str, ...]] = ()  # ManiSkill's ids of the robot's downloads
    actor_memory_gib = 1.2
    actor_gpu_gib = 1.0  # a guess
    chunk_stops_at_success = True
    packages = ("mani-skill", "sapien")
    spare_scenes = UNLIMITED

    def __init__(self, settings: ManiSkillSettings) -> None:
        super().__init__(settings)
        in_file = horizons_in_file(settings.task_file) if settings.task_file and not settings.task else None
        self.tasks = list(dict.fromkeys(settings.task or (self.built_in if in_file is None else in_file)))
        if not self.tasks:
            raise InputError(f"No register_env call in {settings.task_file} names a task. Name it as env.task.")
        self._tasks = [self.built_in.get(name) or self._other_task(name) for name in self.tasks]
        self._others = [name for name in self.tasks if name not in self.built_in]
        self.default_max_steps = max(task.horizon for task in self._tasks)
        self.success_at_end, self.rewards_progress = settings.success_at_end, settings.reward == "progress"

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        return {name: _PPO}

    def horizon(self, task: int) -> int:
        """env.max_steps sets the longest horizon, and the others keep their ratio to it."""
        return math.ceil(self._tasks[task].horizon * self.max_steps / self.default_max_steps)

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        require_extra("mani_skill", "maniskill")
        self._require_files(config.eval.tasks or config.train.tasks)
        if self._others or self.settings.task_file or self.settings.task_options:
            _require(self._task_check(self._others or self.tasks[:1]))
        return {"assets": self._assets, "task": self.tasks}

    def prepare_scenes(self, config: Config, kind: JobKind) -> dict[str, Any]:
        """Only now is it known which of the two lists of tasks the job uses."""
        if kind.scores:
            self._require_files(config.eval.tasks)
        if kind.learns_from_rollouts or kind.uses_expert(config) or not kind.scores or config.eval.training_scenes:
            self._require_files(config.train.tasks)
        return {}

    def download(self, config: Config) -> Path | None:
        if self._others or assets.missing_files(self._assets, self.tasks):
            arguments = (self.settings.model_dump(mode="json"),)
            _require(Check("download", f"{_PROBES}:download", _DOCS, arguments, deadline=7200))
        return self._assets if self._others or assets.files_of(self.tasks) else None

    def graphics_check(self, device: str, thorough: bool) -> Check:
        if not thorough:
            return vulkan.SCENE_CHECK
        present = [name for name in self.tasks if not assets.missing_files(self._assets, [name])]
        return self._task_check((present or self.tasks)[:1])

    @classmethod
    def installation_checks(cls) -> list[Check]:
        return [Check("maniskill", f"{_PROBES}:check_installation", _DOCS)]

    def actor_environment(self) -> dict[str, str]:
        return vulkan.actor_environment() | {"LP_NUM_THREADS": "0"}  # Mesa renders on the actor's own thread

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        options = dict(option.split("=", 1) for option in self.settings.task_options)
        return ManiSkillEnv(
            self.tasks[task],
            cameras=cameras,
            max_steps=self.horizon(task),
            task_options={name: yaml.safe_load(text) for name, text in options.items()},
            render_mode="rgb_array",
            **self.settings.model_dump(include={"reward", "success_at_end", "task_file", "assets"}),
            **self._robot_arguments(),
        )

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        """A task has the same scenes, whichever other tasks the suite has."""
        return Scene(2 * trial + (split == "train"))

    def held_out_scene(self, task: int, trial: int) -> Scene:
        return Scene(_FIRST_HELD_OUT_SEED + trial)

    def expert(self, env: Any, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        return expert.Expert(env.unwrapped.name, env.unwrapped.task, rng)

    @property
    def expert_tasks(self) -> Sequence[int]:
        return [index for index, name in enumerate(self.tasks) if name in expert.SCRIPTS]

    def protocols(self) -> dict[str, dict[str, Any]]:
        return {"default": self._tasks_as_keys()}

    def protocol(self, trials: int) -> dict[str, Any]:
        return {"sim_backend": SIM_BACKEND, "success_at_end": self.success_at_end}

    def content(self) -> dict[str, str]:
        digests = [digest_path(self._assets / "data" / file) for file in assets.files_of(self.tasks)]
        present = [digest for digest in digests if digest.startswith("sha256:")]
        return {"assets": digest_of(str(present).encode())} if present else {}

    @abstractmethod
    def _robot_arguments(self) -> dict[str, Any]: ...

    def _tasks_as_keys(self) -> dict[str, Any]:
        """The choice of tasks is no departure from a protocol."""
        return {"env.task": self.tasks} | ({"env.max_steps": self.max_steps} if self._others else {})

    def _other_task(self, name: str) -> Task:
        file, horizon = self.settings.task_file, self.settings.max_steps
        if name in TASKS:
            raise InputError(f"{name} has another robot than {self.settings.suite}. `vla-rl list` shows its suite.")
        if horizon:
            return Task(horizon)
        known = horizons_in_file(file) if file else {}
        if registered := known.get(name):
            return Task(registered)
        if name in known:
            raise InputError(f"{file} does not give the horizon of {name} as a number. Set env.max_steps.")
        error = unknown("task", name, [*known, *self.built_in])
        raise InputError(f"{error} For another of ManiSkill's tasks, also give its horizon as env.max_steps.")

    @property
    def _assets(self) -> Path:
        return assets.assets_folder(self.settings.assets)

    def _require_files(self, chosen: Sequence[str] | None) -> None:
        assets.require_files(self._assets, [self.tasks[task] for task in self.select_tasks(chosen)])

    def _task_check(self, tasks: Sequence[str]) -> Check:
        arguments = (self.settings.model_dump(mode="json"), tasks)
        return Check("maniskill", f"{_PROBES}:check_tasks", _DOCS, arguments, deadline=600, renders=True)


class PandaSuite(ManiSkillSuite):
    settings_type = PandaSettings
    settings: PandaSettings
    built_in = PANDA_TASKS
    saved_keys = ("control_mode", "image_size")

    def __init__(self, settings: PandaSettings) -> None:
        super().__init__(settings)
        size = ACTION_SIZES[settings.control_mode]
        shared = min((task.cameras for task in self._tasks), key=len)
        cameras = settings.cameras or list(shared)
        self.platform = PANDA.model_copy(update={"action_size": size, "gripper_dims": [size - 1], "cameras": cameras})

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        tasks = {"_".join([name, *words_of(task)]): {"env.task": task, **_PPO} for task in PANDA_TASKS}
        return super().recipes(name) | tasks

    @property
    def expert_tasks(self) -> Sequence[int]:
        return super().expert_tasks if self.settings.control_mode in expert.CONTROL_MODES else ()

    def _robot_arguments(self) -> dict[str, Any]:
        return self.settings.model_dump(include={"control_mode", "image_size"})


class BridgeSuite(ManiSkillSuite):
    settings_type = BridgeSettings
    settings: BridgeSettings
    built_in = BRIDGE_TASKS
    robot_assets = ("widowx250s",)
    saved_keys = ("train_starts", "proprio")
    training_protocol: Mapping[str, Any] = {"env.train_starts": "benchmark"}

    def __init__(self, settings: BridgeSettings) -> None:
        super().__init__(settings)
        self.platform = SIMPLER_BRIDGE.model_copy(update={"proprio_size": 8} if settings.proprio == "joints" else {})

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        if self.tasks[task] in self._others:
            return super().scene(split, task, trial)
        if split == "train" and self.settings.train_starts == "fresh":
            return self._fresh(super().scene(split, task, trial), task, trial)
        return Scene(0, {"episode_id": trial % BRIDGE_TRIALS})

    def trains_on_scored_scenes(self, trials: int) -> bool:
        return self.settings.train_starts == "benchmark"

    def held_out_scene(self, task: int, trial: int) -> Scene:
        scene = super().held_out_scene(task, trial)
        return scene if self.tasks[task] in self._others else self._fresh(scene, task, trial)

    def scene_count(self, split: Split) -> int | None:
        count = super().scene_count(split)
        is_stored = split == "validation" or self.settings.train_starts == "benchmark"
        return min(count or BRIDGE_TRIALS, BRIDGE_TRIALS) if is_stored and self._has_stored_states else count

    def protocols(self) -> dict[str, dict[str, Any]]:
        keys = self._tasks_as_keys() | ({"eval.trials": BRIDGE_TRIALS} if self._has_stored_states else {})
        return {
            "simpler": keys | {"eval.temperature": None},
            "rlinf": keys | {"eval.temperature": 0.6},
            "rl4vla": keys | {"eval.temperature": 0.6, "env.success_at_end": True},
        }

    def departures(self) -> list[str]:
        return [f"ManiSkill 3's {SIM_BACKEND} back end"]

    def _robot_arguments(self) -> dict[str, Any]:
        return {"binary_gripper": True, "proprio": self.settings.proprio}

    @property
    def _has_stored_states(self) -> bool:
        return len(self._others) < len(self.tasks)

    def _fresh(self, scene: Scene, task: int, trial: int) -> Scene:
        return Scene(scene.seed, {"episode_id": trial, "jitter": self._tasks[task].jitter})


def _require(check: Check) -> None:
    if (finding := check.run()).status == "failed":
        raise MachineError(str(finding))
