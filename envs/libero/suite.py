"""The LIBERO suites, as the core sees them."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium
import numpy as np
from pydantic import Field, NonNegativeInt

from vla_rl.config import roles
from vla_rl.config.schema import Config, EnvSettings
from vla_rl.config.shifts import SHIFT_KINDS
from vla_rl.config.validation import UserPath
from vla_rl.errors import InputError, MachineError
from vla_rl.machine.hardware import Hardware
from vla_rl.platforms import LIBERO
from vla_rl.suite import UNLIMITED, Scene, Shift, Split, Suite
from vla_rl.utils.checks import Check

from . import benchmark, gl
from .assets import digest_assets, find_assets
from .catalogue import base_suite
from .expert import SCRIPTS, Expert
from .shifts import shifted
from .tasks import Instructions, find_tasks
from .upstream import import_environment

_FIRST_FRESH_SEED = 1_000_000_000  # far from the small seeds that the benchmark's initial states may come from
_FIRST_HELD_OUT_SEED = 500_000_000


class LiberoSettings(EnvSettings):
    train_starts: roles.TrainingScenes[Literal["fresh", "benchmark"]] = "fresh"
    """LIBERO: training's initial states: fresh (newly sampled), or benchmark (the 50 test states, as in RLinf)."""
    eval_starts: roles.Env[Literal["benchmark", "fresh"]] = "benchmark"
    """LIBERO: evaluation's initial states: benchmark (the 50 test states), or fresh (any number, newly sampled)."""
    bddl: roles.Location[UserPath | None] = None
    """LIBERO: your own .bddl file, or a folder of them, to replace the suite's tasks. Initial states are sampled."""
    bddl_instructions: Annotated[Instructions, roles.Role("scoring", needs="env.bddl")] = "trained"
    """LIBERO: the prompt of a benchmark task in env.bddl: trained (its file name), or language (its :language text)."""
    settle_steps: roles.Env[NonNegativeInt] = benchmark.SETTLE_STEPS
    """LIBERO: no-op actions after each reset, while objects fall into place. They do not count towards the horizon."""
    settle_gripper: roles.Env[benchmark.SettleGripper] = "open"
    """LIBERO: the gripper during the settle steps: open, or idle (it stays half open, as RLinf has it for OpenVLA)."""
    fidelity: roles.TrainingScenes[benchmark.Fidelity] = "exact"
    """LIBERO: simulation in training: exact, or fast (the same dynamics up to solver tolerance; simpler rendering)."""
    eval_fidelity: roles.Env[benchmark.Fidelity] = "exact"
    """LIBERO: like env.fidelity, for evaluation and validation. Scores in fast are not comparable to published ones."""
    frame_size: roles.Env[Annotated[int, Field(ge=benchmark.SMALLEST_FRAME, le=benchmark.LARGEST_FRAME)]] = (
        benchmark.FRAME_SIZE
    )
    """LIBERO: image height and width in pixels with the exact fidelity. LeRobot's protocol has 360."""
    fast_frame_size: roles.TrainingScenes[
        Annotated[int, Field(ge=benchmark.SMALLEST_FRAME, le=benchmark.FRAME_SIZE)]
    ] = benchmark.FRAME_SIZE
    """LIBERO: image height and width in pixels with the fast fidelity. Lower it for a policy with small inputs."""
    software_rendering: roles.Env[bool] = False
    """LIBERO: render on the CPU with Mesa, even if there is a GPU. The pixels differ slightly from a GPU's."""
    assets: roles.Location[UserPath | None] = None
    """LIBERO: the assets folder. Default: $LIBERO_ASSETS, or else lerobot/libero-assets from the Hub."""
    allow_other_mujoco: roles.Operation[bool] = False
    """LIBERO: allow a MuJoCo version other than 3.3.2. Scores are then not comparable to published ones."""


class LiberoSuite(Suite):
    settings_type = LiberoSettings
    settings: LiberoSettings
    dataset: str  # LIBERO's own suite
    platform = LIBERO
    actor_memory_gib = 0.9
    actor_gpu_gib = 0.5  # a guess
    chunk_stops_at_success = True
    packages = ("mujoco", "hf-libero", "robosuite")
    saved_keys = ("train_starts",)
    training_protocol: Mapping[str, Any] = {"env.train_starts": "benchmark"}
    spare_scenes = UNLIMITED  # held-out scenes are newly sampled, so training loses none
    shift_kinds: tuple[str, ...] = SHIFT_KINDS
    _trials = benchmark.TRIALS  # stored initial states per task

    def __init__(self, settings: LiberoSettings) -> None:
        super().__init__(settings)
        if settings.bddl and settings.train_starts == "benchmark":
            raise InputError("Tasks from env.bddl have no stored initial states. Set env.train_starts=fresh.")
        self.tasks, self.dataset = self._find_tasks(), base_suite(self.name)
        self.title, self.default_max_steps = benchmark.TITLES[self.dataset], benchmark.HORIZONS[self.dataset]
        if settings.bddl:  # its tasks have no stored initial states
            self.training_protocol = {}
        if self.renders_in_software:
            self.actor_gpu_gib = 0.0

    @property
    def name(self) -> str:
        return self.settings.suite

    @property
    def renders_in_software(self) -> bool:
        """Even on a machine with a GPU."""
        return self.settings.software_rendering or gl.backend() == "osmesa"

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        benchmark.check_mujoco(self.settings.allow_other_mujoco, "env.allow_other_mujoco=true")
        if self.settings.bddl:
            self._check_own_tasks()
        return {"assets": find_assets(self.settings.assets, download)}

    def graphics_check(self, device: str, thorough: bool) -> Check:
        return gl.frame_check(gl.backend(), self.settings.software_rendering)

    def renderers_check(self, device: str, processes: int, thorough: bool) -> Check:
        deadline = 240 if thorough else 120  # of each process; a machine's first load of a task is slow
        arguments = (self.settings.model_dump(mode="json"), processes, device, thorough, deadline)
        function = f"{__package__}.renderers:check_renderers"
        return Check("renderers", function, "See docs/libero.md.", arguments, deadline=deadline + 120, renders=True)

    @classmethod
    def installation_checks(cls) -> list[Check]:
        installation = Check("libero", f"{__package__}.probes:check_installation", "See docs/libero.md.")
        checks = [installation, gl.frame_check("egl"), gl.frame_check("osmesa")]
        with contextlib.suppress(MachineError):  # LIBERO is absent, which the first check reports
            hardware, suite = Hardware.of_this_machine(), cls(LiberoSettings(suite="libero_goal"))
            checks.append(suite.renderers_check("auto", hardware.cores_per_rank(max(hardware.gpus, 1)), thorough=True))
        return checks

    def download(self, config: Config) -> Path:
        return find_assets(self.settings.assets)

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import LiberoEnv

        return LiberoEnv(
            self.name,
            self._tasks[task],
            settle_steps=self.settings.settle_steps,
            settle_gripper=self.settings.settle_gripper,
            cameras=cameras,
            max_steps=self.max_steps,
            assets=self.settings.assets,
            allow_other_mujoco=self.settings.allow_other_mujoco,
            frame_size=self.settings.frame_size,
            fast_frame_size=self.settings.fast_frame_size,
            render_mode="rgb_array",
        )

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        options = _options(self.settings.fidelity if split == "train" else self.settings.eval_fidelity)
        if self._is_fresh(split):
            return Scene(_FIRST_FRESH_SEED + super().scene(split, task, trial).seed, options)
        return Scene(0, {"trial": trial, **options})

    def scene_count(self, split: Split) -> int | None:
        count = super().scene_count(split)
        return count if self._is_fresh(split) else min(count or self._trials, self._trials)

    def trains_on_scored_scenes(self, trials: int) -> bool:
        return not self._is_fresh("train")

    @property
    def scores_fresh_scenes(self) -> bool:
        return self._is_fresh("validation")

    def held_out_scene(self, task: int, trial: int) -> Scene:
        return Scene(_FIRST_HELD_OUT_SEED + trial * len(self.tasks) + task, _options(self.settings.eval_fidelity))

    def shifted(self, scene: Scene, task: int, shift: Shift) -> Scene:
        return shifted(scene, self._tasks[task].instruction, shift)

    def expert(self, env: Any, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        return Expert(env.unwrapped.simulation, env.unwrapped.instruction, rng)

    @property
    def expert_tasks(self) -> Sequence[int]:
        return [i for i, task in enumerate(self._tasks) if task.suite == "libero_goal" and task.instruction in SCRIPTS]

    def actor_environment(self) -> dict[str, str]:
        return gl.environment(gl.backend(), self.settings.software_rendering) | import_environment()

    def protocols(self) -> dict[str, dict[str, Any]]:
        trials, greedy = {"eval.trials": self._trials}, {"eval.temperature": None}
        published: dict[str, dict[str, Any]] = {
            "openvla": trials | greedy,
            "simplevla": trials | greedy | {"env.max_steps": 512},
            # RLinf scores its fine-tuned models greedily, and samples from those that RL has trained.
            "rlinf": trials | {"env.max_steps": 512, "env.settle_steps": 15, "env.settle_gripper": "idle"},
            "openpi": trials | greedy,
            "lerobot": greedy
            | {
                "eval.trials": min(10, self._trials),
                "env.max_steps": benchmark.LEROBOT_HORIZONS[self.dataset],
                "env.frame_size": 360,
            },
        }
        if horizon := benchmark.RLINF_PI_HORIZONS.get(self.dataset):  # for its pi0 and pi0.5
            published["rlinf_pi"] = trials | greedy | {"env.max_steps": horizon, "env.settle_steps": 15}
        return published

    def departures(self) -> list[str]:
        found = [f"env.bddl={self.settings.bddl.name}"] if self.settings.bddl else []
        mujoco = next(iter(distributions(name="mujoco")), None)
        if mujoco and mujoco.version != benchmark.MUJOCO_VERSION:
            found.append(f"MuJoCo {mujoco.version}")
        if gl.backend() == "osmesa":
            found.append("MUJOCO_GL=osmesa")
        return found

    def protocol(self, trials: int) -> dict[str, Any]:
        own = {t.name: hashlib.sha256(t.bddl.encode()).hexdigest() for t in self._tasks} if self.settings.bddl else {}
        is_fast = self.settings.eval_fidelity == "fast"
        return {
            **self.settings.model_dump(include={"train_starts", "settle_steps"}),
            "gl": gl.backend(),
            **({"software_rendering": True} if self.settings.software_rendering else {}),
            **({"eval_starts": "fresh"} if self.settings.eval_starts == "fresh" else {}),
            **({"bddl_sha256": own} if own else {}),
            **({"fidelity": "fast", "frame_size": self.settings.fast_frame_size} if is_fast else {}),
        }

    def content(self) -> dict[str, str]:
        try:
            return {"assets": digest_assets(find_assets(self.settings.assets, download=False))}
        except (MachineError, OSError):
            return {}

    def _find_tasks(self) -> Sequence[str]:
        self._tasks = find_tasks(self.name, self.settings.bddl, self.settings.bddl_instructions)
        return [task.name for task in self._tasks]

    def _check_own_tasks(self) -> None:
        """In a child process, since importing LIBERO loads OpenGL, after which a model's imports may crash."""
        arguments, environment = (self.settings.model_dump(mode="json"),), self.actor_environment()
        finding = Check("env.bddl", f"{__package__}.probes:check_own_tasks", "", arguments, environment).run()
        if finding.status != "ok":
            raise InputError(str(finding))

    def _is_fresh(self, split: Split) -> bool:
        starts = self.settings.train_starts if split == "train" else self.settings.eval_starts
        return self.settings.bddl is not None or starts == "fresh"


def _options(fidelity: benchmark.Fidelity) -> dict[str, Any]:
    return {} if fidelity == "exact" else {"fidelity": fidelity}
