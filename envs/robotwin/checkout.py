"""The files of a RoboTwin checkout, read without running any of its code."""

import ast
import copy
import hashlib
import importlib.util
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_yaml
from vla_rl.config.validation import expand_home
from vla_rl.errors import MachineError, unknown
from vla_rl.storage.digests import digest_of
from vla_rl.utils.limits import refuse_lfs_pointer

from .embodiment import Embodiment
from .task_config import TaskConfig, checked_horizon

_GET_ASSETS = "Download RoboTwin's assets into it, with _download_assets.sh in its scripts/ or script/ folder."
_CONFIG_FOLDERS = ("env_cfg/task_config", "task_config")  # since August 2026, and before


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
            for configs in (root / name for name in _CONFIG_FOLDERS):
                if (configs / "_embodiment_config.yml").is_file():
                    return cls(root, root, "envs", configs)
            raise MachineError(
                f"{root} has no _embodiment_config.yml in {' or '.join(_CONFIG_FOLDERS)}. Clone it again."
            )
        # The tests have RoboTwin's code as an installed package, and only its assets in the root.
        installed = importlib.util.find_spec("robotwin")
        if installed and installed.origin and (root / "assets").is_dir():
            code = Path(installed.origin).parent
            return cls(root, code, "robotwin.envs", code / "configs" / "task")
        raise MachineError(f"{root} has no envs/_base_task.py. Point ROBOTWIN_ROOT at a RoboTwin 2.0 checkout.")

    def environment(self) -> dict[str, str]:
        """Variables that its code reads. An actor gets them at launch, since a later write can crash Ray's threads."""
        return {} if self.package == "envs" else {"ASSETS_PATH": str(self.root)}

    def task_config(self, name: str) -> TaskConfig:
        # A clone that was updated keeps the user's own files in the earlier folder.
        folders = (self.root / _CONFIG_FOLDERS[-1], self.configs)
        files = {file.stem: file for folder in folders for file in sorted(folder.glob("[!_]*.yml"))}
        if name not in files:
            raise unknown("RoboTwin task_config", name, files)
        return TaskConfig.read(files[name], read_yaml(self.configs / "_camera_config.yml"))

    def step_limit(self, task: str) -> int | None:
        """The horizon with which this checkout's own scripts score the task."""
        file = self.configs / "_eval_step_limit.yml"
        return checked_horizon(read_yaml(file).get(task), f"{task} in {file}") if file.exists() else None

    def sha256(self, task: str, config: TaskConfig, embodiment: Embodiment) -> str:
        """Of the code and assets that decide which scene a seed gives. Meshes are left out, as they are gigabytes."""
        arguments, total = self.setup_arguments(task, config, embodiment), hashlib.sha256()
        code, assets = self.code / "envs", self.root / "assets"
        files = [code / f"{task}.py", *sorted(code.glob("_*.py")), *sorted(code.glob("*/*.py"))]
        files += [Path(arguments[f"{side}_robot_file"]) / "config.yml" for side in ("left", "right")]
        for file in (*files, assets / "objects/objaverse/list.json", assets / "objects/same.json"):
            total.update(file.read_bytes())
        for folder in ("objects", "background_texture/unseen"):  # their sizes shift the random numbers
            total.update(f"{sum(1 for _ in (assets / folder).glob('*'))},".encode())
        return total.hexdigest()

    def code_digest(self, task: str) -> str:
        """Of the task's file and the base class, which decide what counts as a success. Comments do not count."""
        files = (self.code / "envs" / f"{name}.py" for name in (task, "_base_task"))
        with warnings.catch_warnings(action="ignore"):  # of invalid escapes
            return digest_of("\n".join(ast.unparse(ast.parse(file.read_bytes())) for file in files).encode())

    def setup_arguments(self, task: str, config: TaskConfig, embodiment: Embodiment) -> dict[str, Any]:
        """What a task's `setup_demo` takes. RoboTwin reports a missing asset late and obscurely, so all are checked."""
        self._check_task(task)
        arguments = copy.deepcopy(config.content)
        _check_plain(self.configs.glob("_*.yml"))
        self._need("objects/objaverse/list.json", "objects/same.json")
        if config.has_textures:
            self._need("background_texture/unseen")
        # Published seed lists were screened in evaluation mode. Outside it, a randomised seed is another scene.
        arguments |= {"task_name": task, "task_config": config.file.stem, "eval_mode": True, "render_freq": 0}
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

    def seen_textures(self) -> list[str]:
        """As RoboTwin names them: without the suffix, and below assets/background_texture."""
        folder = "background_texture/seen"
        if not (names := sorted(file.stem for file in (self.root / "assets" / folder).glob("[!.]*.png"))):
            raise MachineError(f"{self.root} has no textures in assets/{folder}. {_GET_ASSETS}")
        return [f"seen/{name}" for name in names]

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
