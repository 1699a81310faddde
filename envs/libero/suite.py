"""The LIBERO suites, as the core sees them."""

from collections.abc import Sequence
from typing import Any, Literal

import gymnasium

from vla_rl.config.schema import EnvSettings
from vla_rl.config.validation import UserPath
from vla_rl.platforms import LIBERO
from vla_rl.suite import Scene, Split, Suite

from . import benchmark, gl
from .assets import find_assets

_FIRST_FRESH_SEED = 1_000_000_000  # far from the small seeds that the benchmark's own starts may have come from


class LiberoSettings(EnvSettings):
    train_starts: Literal["fresh", "benchmark"] = "fresh"
    """LIBERO: train on fresh starts, or on the benchmark's 50 validation starts as SimpleVLA-RL and RLinf do."""
    assets: UserPath | None = None
    """LIBERO: its assets folder. Default: $LIBERO_ASSETS, else lerobot/libero-assets from the Hub."""
    allow_other_mujoco: bool = False
    """LIBERO: run on a MuJoCo other than 3.3.2. Scores are then not comparable with published ones."""


class LiberoSuite(Suite):
    settings_type = LiberoSettings
    settings: LiberoSettings
    platform = LIBERO
    packages = ("mujoco", "hf-libero", "robosuite")

    def __init__(self, settings: LiberoSettings) -> None:
        super().__init__(settings)
        self.tasks = benchmark.task_names(self.name)
        self.default_max_steps = benchmark.HORIZONS[self.name]

    @property
    def name(self) -> str:
        return self.settings.suite

    def prepare(self) -> dict[str, Any]:
        benchmark.check_mujoco(self.settings.allow_other_mujoco, "env.allow_other_mujoco=true")
        gl.check_library()
        return {"assets": find_assets(self.settings.assets)}

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import LiberoEnv

        return LiberoEnv(
            self.name,
            task,
            cameras=cameras,
            max_steps=self.max_steps,
            assets=self.settings.assets,
            allow_other_mujoco=self.settings.allow_other_mujoco,
            render_mode="rgb_array",
        )

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        if self._is_fresh(split):
            return Scene(_FIRST_FRESH_SEED + trial * len(self.tasks) + task)
        return Scene(0, {"trial": trial})

    def scene_count(self, split: Split) -> int:
        if self._is_fresh(split):
            return self.settings.train_scenes
        return benchmark.TRIALS if split == "validation" else min(benchmark.TRIALS, self.settings.train_scenes)

    def actor_environment(self) -> dict[str, str]:
        # Mesa's helper threads give the same pixels, and only compete with the other actors.
        return {"MUJOCO_GL": gl.backend(), "PYOPENGL_PLATFORM": gl.backend(), "LP_NUM_THREADS": "0"}

    def protocol(self) -> dict[str, Any]:
        return {"train_starts": self.settings.train_starts, "gl": gl.backend()}

    def _is_fresh(self, split: Split) -> bool:
        return split == "train" and self.settings.train_starts == "fresh"
