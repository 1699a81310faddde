"""The tabletop suites, as the core sees them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from pydantic import Field

from vla_rl.config import roles
from vla_rl.config.schema import EnvSettings
from vla_rl.config.shifts import SHIFT_KINDS
from vla_rl.platforms import RobotPlatform
from vla_rl.suite import UNLIMITED, Scene, Shift, Split, Suite

from .shifts import shifted
from .tasks import CAMERA_OFFSET, IMAGE_SIZE, MAX_STEPS, STACK_MAX_STEPS, STACK_TASKS, TASKS, instruction_of

PLATFORM = RobotPlatform(
    name="tabletop",
    action_size=4,
    chunk_length=4,
    proprio_size=4,
    cameras=["wrist"],
    image_size=IMAGE_SIZE,
    bounds="min_max",
)
_EXPERT_NOISE = 0.2  # noisy demonstrations also show how to recover


class TabletopSettings(EnvSettings):
    camera_offset: roles.Env[float] = Field(default=CAMERA_OFFSET, ge=-0.05, le=0.05)
    """Tabletop: the camera's shift from its position in the demonstrations, in metres along both x and y."""


class TabletopSuite(Suite):
    settings_type = TabletopSettings
    settings: TabletopSettings
    platform = PLATFORM
    grippers = (3,)
    tasks: Sequence[str] = TASKS
    default_max_steps = MAX_STEPS
    default_checkpoint = Path(__file__).parent / "checkpoint"
    envs_per_actor = 64
    actor_memory_gib = 0.125
    chunk_stops_at_success = True
    packages = ("mujoco",)
    spare_scenes = UNLIMITED
    shift_kinds = SHIFT_KINDS

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import TabletopEnv

        return TabletopEnv(task, self.max_steps, render_mode="rgb_array")

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        return Scene(super().scene(split, task, trial).seed, {"camera_offset": self.settings.camera_offset})

    def shifted(self, scene: Scene, task: int, shift: Shift) -> Scene:
        return shifted(scene, instruction_of(self.tasks[task]), shift)

    def demonstration_scene(self, task: int, trial: int) -> Scene:
        return Scene(self.scene("train", task, trial).seed, {"camera_offset": 0.0})

    def actor_environment(self) -> dict[str, str]:
        return {"MUJOCO_GL": "disable"}

    def protocol(self, trials: int) -> dict[str, Any]:
        return {"camera_offset": self.settings.camera_offset}

    def expert(self, env: Any, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        from .expert import expert_action

        def act() -> tuple[np.ndarray, np.ndarray]:
            label = expert_action(env.unwrapped)
            return label, label + np.append(rng.normal(0, _EXPERT_NOISE, 3), 0)

        return act


class StackSuite(TabletopSuite):
    tasks = STACK_TASKS
    default_max_steps = STACK_MAX_STEPS
    default_checkpoint = Path(__file__).parent / "stack_checkpoint"

    def protocols(self) -> dict[str, dict[str, Any]]:
        return {"default": {"env.camera_offset": 0.01}}  # stacking needs more precision than picking

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import StackEnv

        return StackEnv(task, self.max_steps, render_mode="rgb_array")


class FlowSuite(TabletopSuite):
    """Only the named block is on the table: a tiny SmolVLA has no FiLM, and is slow to learn which colour is meant."""

    default_checkpoint = Path(__file__).parent / "flow_checkpoint"

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import SingleBlockEnv

        return SingleBlockEnv(task, self.max_steps, render_mode="rgb_array")
