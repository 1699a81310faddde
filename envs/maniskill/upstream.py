"""Imports ManiSkill and builds its tasks, with no prompt."""

import functools
import gc
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import numpy as np

from vla_rl.errors import InputError, MachineError, require_extra, unknown
from vla_rl.suite import GPU_UUID_VARIABLE
from vla_rl.utils.importing import hidden, import_file, without_collecting

from ..graphics import import_triton_first, in_env_actor
from ..vulkan import keep_renderer_alive
from . import assets

SIM_BACKEND = "physx_cpu"


def find_task(task: str, folder: Path, file: Path | None) -> Any:
    """ManiSkill's `EnvSpec` of a task."""
    registry = _import_maniskill(folder)
    if file:
        _import_task_file(file)
    if task not in registry:
        raise unknown("ManiSkill task", task, sorted(registry))
    return registry[task]


def build(spec: Any, control_mode: str | None, options: dict[str, Any]) -> Any:
    """A task's own env, without Gymnasium's wrappers."""
    from mani_skill.utils import download_asset

    def refuse(question: str) -> NoReturn:
        raise MachineError(f"{question.partition(' Would you')[0]} {assets.FIX}")

    arguments = {
        "sim_backend": SIM_BACKEND,
        "render_backend": "gpu" if _has_gpu() else "cpu",
        # Tasks that paste a photograph behind the objects need the segmentation.
        "obs_mode": "rgb+segmentation" if "rgb+segmentation" in spec.cls.SUPPORTED_OBS_MODES else "rgb",
        "control_mode": control_mode,
        # On the CPU's Vulkan driver, the faster shader `minimal` leaves the robot unlit.
        "sensor_configs": {"shader_pack": "default"},
    }
    if fixed := sorted(options.keys() & {*arguments, "num_envs"}):
        raise InputError(f"A task's options cannot set {', '.join(fixed)}. Leave that out.")
    with mock.patch.object(download_asset, "prompt_yes_no", refuse):
        try:
            task = spec.make(**arguments, **options)
        except AssertionError as error:
            if not (supported := re.search(r"not in supported modes: \[(.*)\]", str(error))):
                raise
            raise unknown("control_mode", control_mode, re.findall(r"\w+", supported[1])) from None
    keep_renderer_alive()
    return task


def step(task: Any, action: np.ndarray) -> tuple[Any, dict[str, Any]]:
    """ManiSkill's `step` without the observation. Returns the action as a batch of one, and `info`."""
    import torch
    from mani_skill.envs.sapien_env import BaseEnv

    if type(task).step is not BaseEnv.step:  # the task's own may change the action or read the frames
        return torch.tensor(action)[None], task.step(action)[-1]
    executed = task._step_action(action)
    task._elapsed_steps += 1
    return executed, task.get_info()


@functools.cache
def _import_maniskill(folder: Path) -> dict[str, Any]:
    require_extra("mani_skill", "maniskill")
    import_triton_first()
    # pytorch_kinematics would import MuJoCo, whose EGL keeps the CPU's Vulkan driver from loading.
    with without_collecting(), hidden("mujoco"), mock.patch.dict(os.environ, {assets.VARIABLE: str(folder)}):
        import mani_skill.envs
        from mani_skill.utils.registration import REGISTERED_ENVS

    if (in_use := mani_skill.ASSET_DIR.parent.resolve()) != folder:
        raise InputError(f"ManiSkill was imported with its assets in {in_use}. Use a new process for {folder}.")
    if in_env_actor():
        gc.freeze()  # each reset collects garbage, and would scan the libraries for 0.2 s
        mani_skill.logger.setLevel("ERROR")  # each reset would repeat its advice to the task's author
    return REGISTERED_ENVS


@functools.cache
def _import_task_file(file: Path) -> None:
    """A file inside a package is imported under its own name, so that it can import the rest of that package."""
    if not file.is_file():
        raise InputError(f"The task file {file} does not exist.")
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.append(str(root))
    name = ".".join(file.relative_to(root).with_suffix("").parts)
    import_file(name, file)


def _has_gpu() -> bool:
    import torch

    return bool(os.environ[GPU_UUID_VARIABLE]) if in_env_actor() else torch.cuda.is_available()
