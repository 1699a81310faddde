"""RoboTwin as the core sees it: one task a run, whose trials are scene seeds."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium

from vla_rl.config.schema import Config
from vla_rl.doctor.check import Check
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA
from vla_rl.suite import Scene, Split, Suite

from . import vulkan
from .checkout import Checkout, Embodiment, arm_joints, parse_embodiment
from .seeds import UNSCREENED, SeedList, read_seeds
from .settings import RoboTwinSettings
from .tasks import TASKS, horizon


class RoboTwinSuite(Suite):
    settings_type = RoboTwinSettings
    settings: RoboTwinSettings
    platform = ALOHA
    actor_memory_gib = 1.3
    actor_gpu_gib = 2.0  # a guess
    packages = ("sapien", "toppra")
    saved_keys = ("embodiment", "chunk_mode", "shader")

    def __init__(self, settings: RoboTwinSettings) -> None:
        super().__init__(settings)
        self.tasks = (settings.task,)
        self.default_max_steps = horizon(settings.task, settings.horizons)
        self.chunk_is_one_motion = settings.chunk_mode == "spline"
        self._embodiment = parse_embodiment(settings.embodiment)

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        return {f"{name}_{task}": {"env.task": task, "eval.trials": 100} for task in TASKS}

    def defaults(self, device: str) -> dict[str, Any]:
        return {"shader": "rt" if device == "cuda" else "default"}

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        settings = self.settings
        if not settings.allow_seed_overlap and (shared := self._overlap(config.eval.trials)):
            raise InputError(
                f"{len(shared)} validation seeds are training seeds too, such as {shared[0]}. Give env.train_seeds and "
                "env.eval_seeds lists that are apart, or set env.allow_seed_overlap=true."
            )
        checkout = Checkout.find(settings.root)
        joints = arm_joints(checkout.setup_arguments(settings.task, settings.task_config, self._embodiment))
        if joints != (6, 6):
            raise InputError(f"env.embodiment has arms of {joints} joints, and the aloha platform needs 6 each.")
        vulkan.require_sapien()
        return {"root": checkout.root}

    def graphics_check(self, device: str, thorough: bool) -> Check:
        shader = self.settings.shader or (None if device == "auto" else self.defaults(device)["shader"])
        # Only a ray-traced frame shows whether the denoiser runs on this GPU. On the CPU it would take too long.
        return vulkan.frame_check(shader) if thorough or (device, shader) == ("cuda", "rt") else vulkan.SCENE_CHECK

    @classmethod
    def installation_checks(cls) -> list[Check]:
        return [vulkan.INSTALLATION_CHECK, vulkan.frame_check(None)]

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        from .env import RoboTwinEnv

        return RoboTwinEnv(**self._env_arguments(), cameras=cameras, render_mode="rgb_array")

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        pool = self.settings.train_instruction_type if split == "train" else self.settings.instruction_type
        return Scene(self._seeds[split].seeds[trial], {"instruction_type": pool})

    def scene_count(self, split: Split) -> int:
        listed = len(self._seeds[split].seeds)
        return min(listed, self.settings.train_scenes) if split == "train" else listed

    def fit_trials(self, wanted: int) -> int:
        return min(wanted, self.scene_count("validation"))  # a seed list is the user's own choice of size

    def screen_seeds(self, split: Split, first: int | None, count: int, workers: int, output: Path) -> None:
        from .screening import screen

        first = UNSCREENED[split].start if first is None else first
        screen(self._env_arguments() | {"shader": "default"}, first, count, workers, output)

    def actor_environment(self) -> dict[str, str]:
        # Asked in the rank, whose mask Ray has narrowed to its own card. SAPIEN draws on a card that CUDA can see.
        card = os.environ.get("CUDA_VISIBLE_DEVICES")
        checkout = Checkout.find(self.settings.root).environment() if self.settings.root else {}
        return checkout | ({"CUDA_VISIBLE_DEVICES": card} if card else {})

    def protocol(self, trials: int) -> dict[str, Any]:
        return {
            **self.settings.model_dump(include={"task", "task_config", "shader", "chunk_mode", "instruction_type"}),
            "train_instruction_type": self.settings.train_instruction_type,
            "embodiment": self._embodiment,
            "seed_screening": {split: listed.screening for split, listed in self._seeds.items()},
            "validation_seeds": list(self._seeds["validation"].seeds[:trials]),
        }

    def warnings(self, trials: int) -> list[str]:
        found = [self._difference_from_published()]
        if (screening := self._seeds["validation"].screening) != "expert":
            found.append(
                f"Not comparable with published scores, whose scenes RoboTwin's expert can solve: the screening of "
                f"these validation seeds is {screening!r}. Set env.eval_seeds to a list that the expert screened."
            )
        here = {"task_config": self.settings.task_config, "embodiment": list(self._embodiment)}
        for split, listed in self._seeds.items():
            if listed.screened_on not in ({}, here):
                found.append(f"The {split} seeds were screened on {listed.screened_on}, so they are other scenes here.")
        if self.settings.allow_seed_overlap and (shared := self._overlap(trials)):  # else `prepare` has refused it
            found.append(f"{len(shared)} validation seeds are training seeds too.")
        return [warning for warning in found if warning]

    def _difference_from_published(self) -> str | None:
        settings = self.settings

        def protocol(embodiment: Embodiment, shader: str | None, chunk_mode: str, max_steps: int) -> list[str]:
            arms = ",".join(map(str, embodiment))
            return [f"embodiment={arms}", f"shader={shader}", f"chunk_mode={chunk_mode}", f"max_steps={max_steps}"]

        ours = protocol(self._embodiment, settings.shader, settings.chunk_mode, self.max_steps)
        published = {
            "RoboTwin's": protocol(("aloha-agilex",), "rt", "per_action", horizon(settings.task, "robotwin")),
            "SimpleVLA-RL's": protocol(parse_embodiment("piper"), "rt", "spline", horizon(settings.task, "simplevla")),
        }
        if ours in published.values():
            return None
        uses = (f"{whose} use {' '.join(s for s in theirs if s not in ours)}" for whose, theirs in published.items())
        return f"Not comparable with published scores: {'; '.join(uses)}."

    @functools.cached_property
    def _seeds(self) -> dict[str, SeedList]:
        files = {"train": self.settings.train_seeds, "validation": self.settings.eval_seeds}
        return {
            split: read_seeds(file, self.settings.task) if file else SeedList(UNSCREENED[split], "none")
            for split, file in files.items()
        }

    def _overlap(self, trials: int) -> list[int]:
        training = set(self._seeds["train"].seeds[: self.scene_count("train")])
        return [seed for seed in self._seeds["validation"].seeds[:trials] if seed in training]

    def _env_arguments(self) -> dict[str, Any]:
        keys = {"task", "task_config", "embodiment", "shader", "chunk_mode", "instruction_type", "root"}
        return self.settings.model_dump(mode="json", include=keys) | {"max_steps": self.max_steps}
