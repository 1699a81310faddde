"""Detects the layout of HDF5 files. For a known but unsupported layout, the error says how to convert it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations.hdf5_aloha import Aloha
from vla_rl.demonstrations.hdf5_arrays import find, has, members
from vla_rl.demonstrations.hdf5_libero import Libero, demo_names
from vla_rl.demonstrations.hdf5_robotwin import RoboTwin, RoboTwinPairs
from vla_rl.demonstrations.source import Source, keep_open, reading
from vla_rl.errors import InputError

_CONVERT = "Convert it to LeRobot's format"
_LISTED = 12  # names in a message


def open_hdf5(path: Path, files: Sequence[Path], settings: DemoSettings) -> Source:
    if settings.state:
        raise InputError("These HDF5 files have only one state. Remove demos.state, or set it to [] to read none.")
    opened, with_state = keep_open(open_file), settings.state is None
    examples: dict[type[Source], Path] = {}
    # Only one file of each numbered series is examined, since a folder may hold tens of thousands.
    for file in {file.with_name(re.sub(r"\d+", "0", file.name)): file for file in files}.values():
        with reading(file):
            examples.setdefault(_reader(opened(file), file), file)
    if len(examples) > 1:
        mixed = " and ".join(f"{file} ({reader.format})" for reader, file in examples.items())
        raise InputError(f"{path} mixes layouts: {mixed}. Keep each in its own folder.")
    [reader] = examples
    if issubclass(reader, RoboTwin):
        return reader(path, files, opened, with_state, detect_colors=settings.swap_colors is None)
    if reader is Aloha:
        return Aloha(path, files, opened, with_state)
    return Libero(path, files, opened, with_state, settings.name_is_instruction, bool(settings.instruction))


def open_file(file: Path) -> h5py.File:
    with file.open("rb") as stream:
        start = stream.read(8)
    if start.strip(b"\0") and not b"\x89HDF\r\n\x1a\n".startswith(start) and not h5py.is_hdf5(file):
        raise InputError(f"{file} is not an HDF5 file: it starts with {start!r}. Unpack it, or move it out of the way.")
    return h5py.File(file, "r", locking=False)  # many network file systems refuse a lock, and nothing is written


def _reader(root: Any, file: Path) -> type[Source]:
    if has(root, "joint_action"):
        return RoboTwin
    if members(root, "action") and has(root, "vision"):
        return RoboTwinPairs
    if has(root, "action") and members(root, "observations/images"):
        return Aloha
    # OpenVLA's regeneration script leaves no episode in a file if every replay failed.
    is_empty = isinstance(find(root, "data"), h5py.Group) and not members(root, "data")
    if is_empty or has(_first_demo(root), "obs/agentview_rgb"):
        return Libero
    raise InputError(f"{file} {_other_layout(root)}")


def _first_demo(root: Any) -> Any:
    return next((find(root, f"data/{name}") for name in demo_names(root)), None)


def _other_layout(root: Any) -> str:
    """What an unsupported file holds, and what to do about it."""
    if (demo := _first_demo(root)) is not None:
        keys, from_libero = members(demo, "obs"), "problem_info" in find(root, "data").attrs
        if not keys and from_libero:
            return (
                "is a raw recording of LIBERO's teleoperation: it has simulator states, and no frames. "
                "Render them with LIBERO's scripts/create_dataset.py, and name the file that it writes."
            )
        if not keys:
            return (
                "is a raw recording of robosuite or robomimic: it has simulator states, and no frames. "
                f"Render them with robomimic's dataset_states_to_obs.py. {_CONVERT} after that."
            )
        layout = "LIBERO's layout without its camera agentview_rgb" if from_libero else "robomimic's layout"
        return f"has {layout}, which is not supported. Its observations are {_listed(keys)}. {_CONVERT}."
    if any(name.startswith("traj_") for name in root):
        return (
            "has ManiSkill's layout, which is not supported. Replay it with frames, as `python -m "
            f"mani_skill.trajectory.replay_trajectory --save-traj -o rgb` does. {_CONVERT} after that."
        )
    if has(root, "action") and (has(root, "observations") or has(root, "state")):
        return f"has actions, but no frames in observations/images (ALOHA) or vision (RoboTwin). {_CONVERT}."
    return (
        f"has none of the layouts of LIBERO, RoboTwin and ALOHA. It holds {_listed(list(root))}. "
        f"{_CONVERT}, or move it away if it holds no demonstrations."
    )


def _listed(names: Sequence[str]) -> str:
    return (", ".join(map(repr, names[:_LISTED])) or "nothing") + " and more" * (len(names) > _LISTED)
