"""The benchmark's tasks and starts, read from hf-libero's files. Importing its own reader would import torch."""

import ast
import functools
import importlib.util
import io
import pickletools
import zipfile
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Literal

import numpy as np

from vla_rl.errors import InputError, MachineError, require_extra, unknown
from vla_rl.utils.limits import MIB, read_limited

# OpenVLA-OFT's, in actions after the scene has settled.
HORIZONS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
TRIALS = 50
SETTLE_STEPS = 10  # objects start in the air
MUJOCO_VERSION = "3.3.2"
_MUJOCO_PARTS = ("mujoco", "mujoco-core", "mujoco-studio", "mujoco-studio-wasm")  # what 4.2 is split into
CAMERAS = ("agentview", "robot0_eye_in_hand")
FRAME_SIZE = 256
SMALLEST_FRAME = 16
Fidelity = Literal["exact", "fast"]
SettleGripper = Literal["open", "idle"]


@functools.cache
def package_folder() -> Path:
    require_extra("libero", "libero")
    spec = importlib.util.find_spec("libero")
    assert spec and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations))) / "libero"


def check_mujoco(allow_other: bool, switch: str) -> None:
    found = version("mujoco")
    fix = f"pip uninstall -y {' '.join(_MUJOCO_PARTS)} && pip install mujoco=={MUJOCO_VERSION}"
    if found != MUJOCO_VERSION and not allow_other:
        raise MachineError(
            f"LIBERO needs MuJoCo {MUJOCO_VERSION}, and {found} is installed. Newer versions darken the images and "
            f"move objects at the start, so scores change without an error. Run: {fix}\nTo go on anyway, set {switch}."
        )
    if any(core.version != found for core in distributions(name="mujoco-core")):
        raise MachineError(f"MuJoCo {found} was installed over parts of a newer one, and cannot load. Run: {fix}")


def mujoco_library() -> str:
    """For the C functions that Python has no binding for, or too slow a one."""
    import mujoco

    return str(next(Path(mujoco.__file__).parent.glob("libmujoco*")))


@functools.cache
def task_names(suite: str) -> tuple[str, ...]:
    if suite not in HORIZONS:
        raise unknown("LIBERO suite", suite, HORIZONS)
    source = (package_folder() / "benchmark" / "libero_suite_task_map.py").read_text()
    return tuple(ast.literal_eval(source.partition("=")[2].strip())[suite])


def bddl_file(suite: str, task_name: str) -> Path:
    return package_folder() / "bddl_files" / suite / f"{task_name}.bddl"


def initial_states(suite: str, task_name: str) -> np.ndarray:
    """[TRIALS, time + qpos + qvel]. The file is a pickled array; its bytes are picked out and nothing is unpickled."""
    file = package_folder() / "init_files" / suite / f"{task_name}.pruned_init"
    content = read_limited(file, 16 * MIB)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        arguments = [argument for opcode, argument, _ in pickletools.genops(pickled) if "PUT" not in opcode.name]
    except (zipfile.BadZipFile, StopIteration, ValueError):
        arguments = []
    texts = [argument for argument in arguments if isinstance(argument, str)]
    if not {"f8", "<"} <= set(texts) or TRIALS not in arguments:
        raise InputError(f"{file} does not hold {TRIALS} starts. Reinstall hf-libero.")
    return np.frombuffer(max(texts, key=len).encode("latin1"), "<f8").reshape(TRIALS, -1)
