"""What a RoboTwin task config states, and whether it is one of the benchmark's."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_yaml
from vla_rl.errors import InputError, unknown

from .embodiment import STOCK_ROBOT, Embodiment, parse_embodiment

# These are about recording data, or have an `env` key of their own.
_NOT_OF_THE_SCENE = {
    *("render_freq", "episode_num", "use_seed", "save_freq", "language_num", "data_type", "pcd_down_sample_num"),
    *("pcd_crop", "save_path", "clear_cache_freq", "collect_data", "eval_video_log", "planner_backend", "task_name"),
    *("embodiment", "eval_instruction", "step_lim"),
}
_D435 = {"fovy": 37, "w": 320, "h": 240}
_CAMERAS = {"head_camera_type": _D435, "wrist_camera_type": _D435}
_NO_RANDOMIZATION = {  # also what RoboTwin takes for a key that is left out
    "random_background": False,
    "cluttered_table": False,
    "clean_background_rate": 1,
    "random_head_camera_dis": 0,
    "random_table_height": 0,
    "random_light": False,
    "crazy_random_light_rate": 0,
    "random_embodiment": False,
}
_RANDOMIZATION = _NO_RANDOMIZATION | {
    "random_background": True,
    "cluttered_table": True,
    "clean_background_rate": 0.02,
    "random_table_height": 0.03,
    "random_light": True,
    "crazy_random_light_rate": 0.02,
}
STOCK_SCENES = {
    "demo_clean": {"domain_randomization": _NO_RANDOMIZATION, "camera": _CAMERAS},
    "demo_randomized": {"domain_randomization": _RANDOMIZATION, "camera": _CAMERAS},
}


@dataclass(frozen=True)
class TaskConfig:
    file: Path
    content: dict[str, Any]
    cameras: dict[str, Any]  # the field of view and size of the head's and of the wrists'

    @classmethod
    def read(cls, file: Path, camera_models: dict[str, Any]) -> "TaskConfig":
        content = read_yaml(file)
        for section in ("domain_randomization", "camera"):
            if not isinstance(content.setdefault(section, {}), dict):
                raise InputError(f"{section} in {file} should have keys of its own, as in demo_clean.yml.")
        models = {key: str(content["camera"].get(key, "D435")) for key in _CAMERAS}
        for key, model in models.items():
            if model not in camera_models:
                raise unknown(f"{key} in {file}:", model, camera_models)
        return cls(file, content, {key: camera_models[model] for key, model in models.items()})

    @property
    def embodiment(self) -> Embodiment | None:
        if (stated := self.content.get("embodiment")) is None:
            return None
        try:
            return parse_embodiment(stated)
        except InputError as error:
            raise InputError(f"In {self.file}: {error}") from None

    def required_embodiment(self) -> Embodiment:
        if self.embodiment is None:
            raise InputError(f"{self.file} names no robot. Add `embodiment:` to it, or set env.embodiment.")
        return self.embodiment

    @property
    def instruction_type(self) -> str | None:
        """RoboTwin's own configs have stated it since they moved to env_cfg/."""
        if (stated := self.content.get("eval_instruction")) is None:
            return None
        if (pool := str(stated).strip().lower()) not in ("seen", "unseen"):
            raise unknown(f"eval_instruction in {self.file}:", pool, ("seen", "unseen"))
        return pool

    @property
    def max_steps(self) -> int | None:
        return checked_horizon(self.content.get("step_lim"), f"step_lim in {self.file}")

    @property
    def has_textures(self) -> bool:
        return bool(self.content["domain_randomization"].get("random_background"))

    def frame_shape(self, camera: str) -> tuple[int, int, int]:
        size = self.cameras["head_camera_type" if camera == "head_camera" else "wrist_camera_type"]
        return size["h"], size["w"], 3

    @property
    def variant(self) -> str | None:
        """The stock config whose scenes this one gives, whatever its own name and its robot."""
        return next((name for name, scene in STOCK_SCENES.items() if scene == self._scene), None)

    @property
    def is_stock(self) -> bool:
        """If so, it says what RoboTwin ships, and not what the user chose."""
        return self.variant == self.file.stem and self.embodiment == STOCK_ROBOT

    @property
    def sha256(self) -> str:
        """Of all that decides its scenes, apart from the robot."""
        return hashlib.sha256(json.dumps(self._scene, default=str).encode()).hexdigest()

    @property
    def _scene(self) -> dict[str, Any]:
        others = {key: self.content[key] for key in sorted(self.content.keys() - _NOT_OF_THE_SCENE, key=str)}
        randomization = _NO_RANDOMIZATION | self.content["domain_randomization"]
        return others | {"domain_randomization": randomization, "camera": self.cameras}


def checked_horizon(stated: Any, where: str) -> int | None:
    if stated is not None and (type(stated) is not int or stated < 1):
        raise InputError(f"{where} is {stated!r}. Give a whole number of actions, 1 or more.")
    return stated
