"""RoboTwin as the core sees it: one task per suite, whose trials are scene seeds."""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from vla_rl.config.schema import Config
from vla_rl.errors import InputError, MachineError
from vla_rl.jobs import JobKind
from vla_rl.machine.hardware import Hardware
from vla_rl.platforms import ALOHA
from vla_rl.suite import Scene, Split, Suite
from vla_rl.utils.checks import Check
from vla_rl.utils.limits import GIB

from .. import vulkan
from . import probes, protocols, screening
from .checkout import Checkout, arm_joints
from .embodiment import STOCK_ROBOT, Embodiment, parse_embodiment, spell_embodiment
from .seeds import UNSCREENED, SeedList, read_seeds
from .settings import RoboTwinSettings
from .task_config import STOCK_SCENES, TaskConfig
from .tasks import TASKS, horizon

_MOST_HELD_OUT = 100_000  # the limit of eval.trials


class RoboTwinSuite(Suite):
    settings_type = RoboTwinSettings
    settings: RoboTwinSettings
    platform = ALOHA
    grippers = (6, 13)
    actor_memory_gib = 1.3
    actor_gpu_gib = 2.0  # a guess
    chunk_stops_at_success = True
    packages = ("sapien", "toppra")
    training_protocol: Mapping[str, Any] = {"env.train_textures": "unseen", "env.train_instruction_type": "seen"}
    robot_keys = ("env.embodiment",)

    def __init__(self, settings: RoboTwinSettings) -> None:
        super().__init__(settings)
        self.tasks = (settings.task,)
        self.default_max_steps = horizon(settings.task, settings.horizons or "robotwin")
        self.chunk_is_one_motion = settings.chunk_mode == "spline"
        self.saved_keys = ("embodiment",) * bool(settings.embodiment) + ("chunk_mode", "shader")

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        return {f"{name}_{task}": {"env.task": task, "with_ppo": "ppo_oft_robotwin"} for task in TASKS}

    def defaults(self, device: str) -> dict[str, Any]:
        return {"shader": "rt" if device == "cuda" else "default"}

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        settings = self.settings
        self._refuse_overlap(config.eval.trials)
        checkout = Checkout.find(settings.root)
        task_config = checkout.task_config(settings.task_config)
        joints = arm_joints(checkout.setup_arguments(settings.task, task_config, self._embodiment))
        if joints != (6, 6):
            raise InputError(f"env.embodiment has arms of {joints} joints, and the aloha platform needs 6 each.")
        if task_config.has_textures and settings.train_textures == "seen":
            checkout.seen_textures()
        probes.require_sapien()
        if settings.screen_seeds and not screening.has_planner():
            raise MachineError(
                "env.screen_seeds=true needs cuRobo, for RoboTwin's expert. Install it, or set it to false."
            )
        # A dry run's config may be for another machine, so it leaves the choice open.
        decides = settings.screen_seeds is None and download
        return {"root": checkout.root} | ({"screen_seeds": screening.has_planner()} if decides else {})

    def prepare_scenes(self, config: Config, kind: JobKind) -> dict[str, Any]:
        """Screens the seeds that the job will score or train on, unless the user gave lists."""
        if not self.settings.screen_seeds or not kind.scores:  # `collect` keeps only successes anyway
            return {}
        trials, arguments, filled = config.eval.trials, self._screening_arguments(), {}
        wanted: list[tuple[Split, str, int]] = [("validation", "eval_seeds", trials)]
        if kind.learns_from_rollouts:
            wanted.append(("train", "train_seeds", self.settings.train_scenes + trials * config.eval.held_out))
        elif config.eval.training_scenes:
            wanted.append(("train", "train_seeds", min(self.settings.train_scenes, trials)))
        for split, key, count in wanted:
            file = screening.cache_file(arguments, split)
            if getattr(self.settings, key) in (None, file):
                first = UNSCREENED[split].start
                screening.screen(self.settings.python, arguments, first, count, self._workers(), file, cached=True)
                filled[key] = file
        type(self)(self.settings.model_copy(update=filled))._refuse_overlap(trials)  # a screened pool reaches further
        return filled

    def graphics_check(self, device: str, thorough: bool) -> Check:
        shader = self.settings.shader or (None if device == "auto" else self.defaults(device)["shader"])
        # Only a ray-traced frame shows whether the denoiser runs on this GPU. On the CPU it would take too long.
        return probes.frame_check(shader) if thorough or (device, shader) == ("cuda", "rt") else vulkan.SCENE_CHECK

    @classmethod
    def installation_checks(cls) -> list[Check]:
        return [probes.INSTALLATION_CHECK, probes.frame_check(None)]

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import RoboTwinEnv

        return RoboTwinEnv(**self._env_arguments(), cameras=cameras, render_mode="rgb_array")

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        seed, pool = self._seeds[split].seeds[trial], self.settings.instruction_type
        if split == "train":
            return self._training_scene(seed)
        return Scene(seed, {"instruction_type": pool} if pool else {})

    @property
    def spare_scenes(self) -> int:
        return len(self._spare_seeds)

    def trains_on_scored_scenes(self, trials: int) -> bool:
        return bool(self._overlap(trials))

    def held_out_scene(self, task: int, trial: int) -> Scene:
        if trial < self.spare_scenes:
            return self._training_scene(self._spare_seeds[trial])
        return super().held_out_scene(task, trial)

    def scene_count(self, split: Split) -> int:
        listed = len(self._seeds[split].seeds)
        return min(listed, self.settings.train_scenes) if split == "train" else listed

    def fit_trials(self, wanted: int) -> int:
        return min(wanted, self.scene_count("validation"))  # a seed list is the user's own choice of size

    def screen_seeds(self, split: Split, first: int | None, count: int, workers: int | None, output: Path) -> None:
        """For `vla-rl seeds`."""
        first, workers = UNSCREENED[split].start if first is None else first, workers or self._workers()
        screening.screen(self.settings.python, self._screening_arguments(), first, count, workers, output, cached=False)

    def actor_environment(self) -> dict[str, str]:
        checkout = Checkout.find(self.settings.root).environment() if self.settings.root else {}
        return checkout | vulkan.actor_environment()

    def protocols(self) -> dict[str, dict[str, Any]]:
        published, name = protocols.published_protocols(self.settings.task), self.settings.task_config
        if name in STOCK_SCENES:
            return published
        try:
            variant = Checkout.find(self.settings.root).task_config(name).variant
        except InputError:  # a stored result's config may be on another machine
            return published
        own = {"env.task_config": name}  # it counts as the stock config whose scenes it gives
        return {n: keys | own if keys["env.task_config"] == variant else keys for n, keys in published.items()}

    def protocol_of_family(self, name: str | None) -> str:
        """On a task that RLinf has no score for, SimpleVLA-RL's protocol has the same settings."""
        return "simplevla" if name == "rlinf" and name not in self.protocols() else super().protocol_of_family(name)

    def choose_settings(self, suggested: dict[str, Any]) -> dict[str, Any]:
        return protocols.choose_settings(self.settings, suggested)

    def robot_of_policy(self, protocol: str | None, trained_with: dict[str, Any], demos: str | None) -> dict[str, Any]:
        robot: Any
        if demos:
            own = self._task_config.embodiment if self._task_config and not self._task_config.is_stock else None
            robot = protocols.robot_of_demonstrations(demos, self.settings.embodiment, own)
        else:
            of_family = protocols.ROBOTS_OF_POLICIES.get(protocol or "")
            robot = self.settings.embodiment or trained_with.get("env.embodiment") or of_family
        return {"env.embodiment": list(map(str, parse_embodiment(robot)))} if robot else {}

    def check_foreign_policy(self) -> None:
        if self.settings.embodiment is None and self._task_config and self._task_config.is_stock:
            raise InputError(
                "Nothing says which robot this checkpoint was trained on, and ALOHA and Piper take actions of one "
                "size. Add model.preset=simplevla or rlinf if it is one of theirs. Otherwise add "
                "env.embodiment=aloha-agilex, as in RoboTwin's own data, or env.embodiment=piper."
            )

    def departures(self) -> list[str]:
        found, name, scored = [], self.settings.task_config, self._seeds["validation"]
        if self.settings.task not in TASKS:
            found.append(f"env.task={self.settings.task}")
        if name in STOCK_SCENES and self._task_config and self._task_config.variant != name:
            found.append(f"an edited {name}.yml")
        if scored.screening != "expert":
            found.append("seeds that RoboTwin's expert has not screened")
        elif not self._was_screened_here(scored):
            found.append("seeds that were screened with another task config or robot")
        return found

    def protocol(self, trials: int) -> dict[str, Any]:
        config = self._task_config
        return {
            **self.settings.model_dump(include={"task", "task_config", "shader", "chunk_mode", "instruction_type"}),
            **({"task_config_sha256": config.sha256} if config and config.variant != config.file.stem else {}),
            "train_instruction_type": self.settings.train_instruction_type,
            **self._own_training_seeds(),
            "embodiment": self._embodiment if self.settings.embodiment or config else STOCK_ROBOT,
            "seed_screening": {split: listed.screening for split, listed in self._seeds.items()},
            "validation_seeds": list(self._seeds["validation"].seeds[:trials]),
        }

    def content(self) -> dict[str, str]:
        try:
            return {"task code": Checkout.find(self.settings.root).code_digest(self.settings.task)}
        except (MachineError, OSError, SyntaxError, ValueError):
            return {}

    def warnings(self, trials: int) -> list[str]:
        found, config = [], self._task_config
        if config and config.embodiment and config.embodiment != self._embodiment and not config.is_stock:
            ours, stated = spell_embodiment(self._embodiment), spell_embodiment(config.embodiment)
            found.append(f"env.embodiment={ours} replaces the robot {stated} that {config.file.name} asks for.")
        if not self._was_screened_here(listed := self._seeds["train"]):
            found.append(f"The training seeds were screened on {listed.screened_on}, so they give other scenes here.")
        if self.settings.allow_seed_overlap and (shared := self._overlap(trials)):  # else `prepare` has refused it
            found.append(f"{len(shared)} validation seeds are training seeds too.")
        return found

    def _own_training_seeds(self) -> dict[str, str]:
        """A digest of the user's list. A cached one grows from job to job, and follows from the other settings."""
        if (file := self.settings.train_seeds) is None or file.parent == screening.cache_folder():
            return {}
        return {"train_seeds_sha256": hashlib.sha256(str(self._seeds["train"].seeds).encode()).hexdigest()}

    def _training_scene(self, seed: int) -> Scene:
        settings = self.settings
        return Scene(seed, {"instruction_type": settings.train_instruction_type, "textures": settings.train_textures})

    def _was_screened_here(self, listed: SeedList) -> bool:
        """Also true of a list that does not say."""
        if not listed.screened_on:
            return True
        here = {"task_config": self.settings.task_config, "embodiment": list(self._embodiment)}
        return listed.screened_on == here

    @functools.cached_property
    def _task_config(self) -> TaskConfig | None:
        try:
            return Checkout.find(self.settings.root).task_config(self.settings.task_config)
        except MachineError:  # no checkout, which `prepare` reports
            return None

    @property
    def _embodiment(self) -> Embodiment:
        if self.settings.embodiment:
            return parse_embodiment(self.settings.embodiment)
        return Checkout.find(self.settings.root).task_config(self.settings.task_config).required_embodiment()

    @functools.cached_property
    def _spare_seeds(self) -> list[int]:
        """Those of the training list that are neither in the pool nor among the seeds to score."""
        scored = self._seeds["validation"].seeds
        is_scored = (scored if isinstance(scored, range) else set(scored)).__contains__
        after_pool = self._seeds["train"].seeds[self.scene_count("train") :][:_MOST_HELD_OUT]
        return list(itertools.filterfalse(is_scored, after_pool))

    @functools.cached_property
    def _seeds(self) -> dict[str, SeedList]:
        files = {"train": self.settings.train_seeds, "validation": self.settings.eval_seeds}
        return {
            split: read_seeds(file, self.settings.task) if file else SeedList(UNSCREENED[split], "none")
            for split, file in files.items()
        }

    def _refuse_overlap(self, trials: int) -> None:
        if not self.settings.allow_seed_overlap and (shared := self._overlap(trials)):
            raise InputError(
                f"{len(shared)} validation seeds are training seeds too, such as {shared[0]}. Give env.train_seeds and "
                "env.eval_seeds lists that do not overlap, or set env.allow_seed_overlap=true."
            )

    def _overlap(self, trials: int) -> list[int]:
        training = set(self._seeds["train"].seeds[: self.scene_count("train")])
        return [seed for seed in self._seeds["validation"].seeds[:trials] if seed in training]

    def _workers(self) -> int:
        """One per core, up to 8, as memory allows."""
        hardware = Hardware.of_this_machine()
        assert hardware.machine
        by_memory = int(hardware.machine.free_memory.amount / (self.actor_memory_gib * GIB))
        return max(min(hardware.cores_per_rank(1), by_memory, 8), 1)

    def _screening_arguments(self) -> dict[str, Any]:
        return self._env_arguments() | {"shader": "default", "embodiment": self._embodiment}

    def _env_arguments(self) -> dict[str, Any]:
        keys = {"task", "task_config", "embodiment", "shader", "chunk_mode", "instruction_type", "root"}
        return self.settings.model_dump(mode="json", include=keys) | {"max_steps": self.max_steps}
