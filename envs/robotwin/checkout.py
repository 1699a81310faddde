"""The files of a RoboTwin checkout, read without running any of its code."""

import ast
import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_yaml
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, MachineError, unknown
from vla_rl.limits import refuse_lfs_pointer

Embodiment = tuple[str] | tuple[str, str, float]  # one two-armed robot, or two arms and the metres between them
_GET_ASSETS = "Download RoboTwin's assets into it, with its script/_download_assets.sh."


def parse_embodiment(given: str | Sequence[Any]) -> Embodiment:
    parts = [given] if isinstance(given, str) else list(given)
    if parts == ["piper"]:  # a single arm, which SimpleVLA-RL and RLinf pair like this
        return "piper", "piper", 0.6
    if len(parts) == 1:
        return (str(parts[0]),)
    try:
        left, right, distance = parts
        return str(left), str(right), float(distance)
    except ValueError:
        raise InputError(f"The embodiment {given} should be aloha-agilex, piper or [left, right, metres].") from None


@dataclass(frozen=True)
class Checkout:
    root: Path  # holds assets/
    code: Path  # the folder above `envs`
    package: str
    configs: Path

    @classmethod
    def find(cls, named: str | os.PathLike[str] | None = None) -> "Checkout":
        named = named or os.environ.get("ROBOTWIN_ROOT")
        if not named:
            raise MachineError("Set ROBOTWIN_ROOT to your clone of RoboTwin-Platform/RoboTwin. See docs/robotwin.md.")
        root = expand_home(named).resolve()
        if (root / "envs" / "_base_task.py").is_file():
            return cls(root, root, "envs", root / "task_config")
        # The tests have RoboTwin's code as an installed package, and only its assets in the root.
        installed = importlib.util.find_spec("robotwin")
        if installed and installed.origin and (root / "assets").is_dir():
            code = Path(installed.origin).parent
            return cls(root, code, "robotwin.envs", code / "configs" / "task")
        raise MachineError(f"{root} has no envs/_base_task.py. Point ROBOTWIN_ROOT at a RoboTwin 2.0 checkout.")

    def environment(self) -> dict[str, str]:
        """What its code reads. An actor gets it at launch, since a write can crash Ray's threads as they read."""
        return {} if self.package == "envs" else {"ASSETS_PATH": str(self.root)}

    def setup_arguments(self, task: str, task_config: str, embodiment: Embodiment) -> dict[str, Any]:
        """What a task's `setup_demo` takes. RoboTwin reports a missing asset late and obscurely, so all are checked."""
        self._check_task(task)
        names = sorted(file.stem for file in self.configs.glob("[!_]*.yml"))
        if task_config not in names:
            raise unknown("RoboTwin task_config", task_config, names)
        arguments = read_yaml(self.configs / f"{task_config}.yml")
        _check_plain(self.configs.glob("_*.yml"))
        self._need("objects/objaverse/list.json", "objects/same.json")
        if arguments.get("domain_randomization", {}).get("random_background"):
            self._need("background_texture/unseen")
        # Evaluation mode draws the unseen textures. Published seed lists were screened in it, and hold only in it.
        arguments |= {"task_name": task, "task_config": task_config, "eval_mode": True, "render_freq": 0}
        arguments |= {"embodiment": list(embodiment), "dual_arm_embodied": len(embodiment) == 1, "save_data": False}
        if len(embodiment) == 3:
            arguments["embodiment_dis"] = embodiment[2]
        robots = read_yaml(self.configs / "_embodiment_config.yml")
        for side, name in (("left", embodiment[0]), ("right", embodiment[:2][-1])):
            if name not in robots:
                raise unknown("RoboTwin embodiment", name, robots)
            folder = self.root / robots[name]["file_path"]
            if not (folder / "config.yml").is_file():
                raise MachineError(f"{self.root} lacks the robot {robots[name]['file_path']}. {_GET_ASSETS}")
            _check_plain([*folder.glob("curobo*.yml"), *folder.glob("collision*.yml")])
            arguments[f"{side}_robot_file"] = str(folder)
            arguments[f"{side}_embodiment_config"] = read_yaml(folder / "config.yml")
        return arguments

    def frame_shape(self, arguments: dict[str, Any], camera: str) -> tuple[int, int, int]:
        model = arguments["camera"]["head_camera_type" if camera == "head_camera" else "wrist_camera_type"]
        size = read_yaml(self.configs / "_camera_config.yml")[model]
        return size["h"], size["w"], 3

    def _check_task(self, task: str) -> None:
        tasks = sorted(file.stem for file in (self.code / "envs").glob("[!_]*.py"))
        if task not in tasks:
            raise unknown("RoboTwin task", task, tasks)
        nodes = ast.walk(ast.parse((self.code / "envs" / f"{task}.py").read_bytes()))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        self._need(*(f"objects/{text}" for text in sorted(texts) if re.fullmatch(r"\d{3}_[\w-]+", text)))

    def _need(self, *assets: str) -> None:
        if missing := [f"assets/{name}" for name in assets if not (self.root / "assets" / name).exists()]:
            raise MachineError(f"{self.root} lacks {', '.join(missing)}. {_GET_ASSETS}")
        for path in (self.root / "assets" / name for name in assets):
            for file in filter(Path.is_file, [path, *path.glob("*.json")]):
                refuse_lfs_pointer(file)


def arm_joints(arguments: dict[str, Any]) -> tuple[int, int]:
    """Of the left arm and the right, without the grippers."""
    left, right = (arguments[f"{side}_embodiment_config"]["arm_joints_name"] for side in ("left", "right"))
    return len(left[0]), len(right[1])


def _check_plain(files: Iterable[Path]) -> None:
    """RoboTwin and cuRobo read these themselves, cuRobo perhaps in a process that `Upstream` does not guard."""
    for file in files:
        read_yaml(file)
