"""The HDF5 files of LIBERO and of RoboTwin."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.config.demos import DemoSettings
from vla_rl.config.files import read_json
from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.source import (
    Known,
    OpenFiles,
    Source,
    check_bytes,
    check_frame_size,
    decode_image,
    in_natural_order,
    reading,
)
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA, LIBERO, libero_instruction

_ORIGINAL_SIDE = 128  # of the frames that LIBERO published


def open_hdf5(files: Sequence[Path], settings: DemoSettings) -> Source:
    if settings.state:
        raise InputError("These HDF5 files have one state. Drop demos.state, or set it to [] to read none.")
    assert settings.path
    # Without a lock: many network file systems refuse one, and nothing is written.
    opened = OpenFiles(lambda file: h5py.File(file, "r", locking=False))
    with reading(files[0]):
        groups = list(opened(files[0]))
    for kind in (Libero, RoboTwin):
        if kind.mark in groups:
            return kind(settings.path, files, opened, with_state=settings.state is None)
    raise InputError(
        f"{files[0]} has neither LIBERO's data nor RoboTwin's joint_action, but {', '.join(groups) or 'nothing'}. "
        "Convert it to LeRobot's format."
    )


def _get(node: Any, path: str) -> Any:
    """A group or an array, unless it would be read from another file."""
    for name in path.split("/"):
        link = node.get(name, getlink=True)
        if link is None:
            raise KeyError(f"{node.name.rstrip('/')}/{name}")
        inner = node[name] if isinstance(link, h5py.HardLink) else None
        if inner is None or (isinstance(inner, h5py.Dataset) and (inner.is_virtual or inner.external)):
            raise InputError(
                f"In {node.file.filename}, {name} is a link or is stored in another file, and those are not followed. "
                "Write the data into the file itself."
            )
        node = inner
    return node


def _matrix(node: Any, path: str) -> np.ndarray:
    array = _get(node, path)
    check_bytes(f"{array.name} in {node.file.filename}", array.nbytes)
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise ValueError(f"{array.name} should be a row of numbers for each step")
    return array[()]


def _frames(array: Any, steps: Sequence[int], length: int, file: Path) -> list[np.ndarray]:
    """Of an array of pixels, or of JPEG files."""
    if len(array) != length:
        raise ValueError(f"{array.name} has {len(array)} frames for {length} steps")
    if array.ndim == 1:
        check_bytes(f"A frame of {file}", array.dtype.itemsize)
        return [decode_image(bytes(array[step]), file) for step in steps]
    if array.ndim != 4 or array.shape[3] != 3 or array.dtype != np.uint8:
        raise ValueError(f"{array.name} should be uint8 [steps, height, width, 3]")
    check_frame_size(file, *array.shape[1:3])
    return [array[step] for step in steps]


class Libero(Source):
    """A file for each task: as LIBERO published it, or as OpenVLA's script regenerates it."""

    mark = "data"
    platform = LIBERO

    def __init__(self, path: Path, files: Sequence[Path], opened: OpenFiles, with_state: bool) -> None:
        self.name = path.name if path.is_dir() else _libero_task(path)
        self._open, self._with_state = opened, with_state
        self._episodes: list[tuple[Path, str]] = []
        kinds = {}
        for file in files:
            with reading(file):
                data = _get(opened(file), "data")
                demos = sorted((name for name in data if name.startswith("demo_")), key=in_natural_order)
                self._episodes += [(file, demo) for demo in demos]
                if demos:  # regenerating leaves none where every replay failed
                    seen = _get(data, f"{demos[0]}/obs")
                    self.cameras = [name for name in seen if name.endswith("_rgb")]
                    kinds[self._kind(data, _get(seen, "agentview_rgb").shape[1])] = file
        if len(kinds) > 1:
            mixed = " and ".join(f"{file} ({kind})" for kind, file in kinds.items())
            raise InputError(f"{path} mixes files whose conventions differ: {mixed}. Keep each kind in its own folder.")
        kind = next(iter(kinds), "regenerated")
        self.format = f"LIBERO HDF5, {kind}"
        self.known = {
            "turn_images": Known(True, "LIBERO stores them upside down"),
            "swap_colors": Known(False, "LIBERO stores RGB"),
            "gripper": Known((-1, 1), "LIBERO's convention"),
            "drop_noops": Known(True, "a policy that learns LIBERO's pauses stalls in them"),
            "action_offset": {
                "original": Known(1, "LIBERO's own files record an observation after its row's action"),
                "regenerated": Known(0, "regenerated files record an observation before its row's action"),
                "rewritten": Known(None, "the files have the attributes of LIBERO's own, but another size of frame"),
            }[kind],
        }

    @staticmethod
    def _kind(data: Any, side: int) -> str:
        if "problem_info" not in data.attrs:
            return "regenerated"
        return "original" if side == _ORIGINAL_SIDE else "rewritten"

    def __len__(self) -> int:
        return len(self._episodes)

    def where(self, index: int) -> str:
        file, demo = self._episodes[index]
        return f"{demo} of {file}"

    def read(self, index: int) -> Episode:
        file, demo = self._episodes[index]
        task = _libero_task(file)
        with reading(self.where(index)):
            data = _get(self._open(file), "data")
            rows = _get(data, demo)
            actions = _matrix(rows, "actions")
            parts = ("obs/ee_states", "obs/gripper_states")
            state = np.hstack([_matrix(rows, part) for part in parts]) if self._with_state else None
            # robosuite's other convention mirrors top and bottom, and is undone first.
            upwards = -1 if data.attrs.get("macros_image_convention") == "opencv" else 1
            instruction = libero_instruction(task)
            if "problem_info" in data.attrs and "_" not in task:  # a file that was renamed
                instruction = "".join(json.loads(data.attrs["problem_info"])["language_instruction"]).strip('"')

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            with reading(self.where(index)):
                array = _get(self._open(file), f"data/{demo}/obs/{camera}")
                return [frame[::upwards] for frame in _frames(array, steps, len(actions), file)]

        return Episode(task, [instruction], actions, state, frames)


def _libero_task(file: Path) -> str:
    return file.stem.removesuffix("_demo")


class RoboTwin(Source):
    """<task>/<config>/data/episode<N>.hdf5, with instructions/episode<N>.json beside data/."""

    mark = "joint_action"
    format = "RoboTwin HDF5"
    platform = ALOHA

    def __init__(self, path: Path, files: Sequence[Path], opened: OpenFiles, with_state: bool) -> None:
        self._files, self._open, self._with_state = files, opened, with_state
        tasks = {_robotwin_task(file) for file in files}
        self.name = tasks.pop() if len(tasks) == 1 else path.name
        with reading(files[0]):
            seen = _get(opened(files[0]), "observation")
            self.cameras = [name for name in seen if "rgb" in list(_get(seen, name))]
            self.was_jpeg = all(_get(seen, f"{name}/rgb").ndim == 1 for name in self.cameras)
        self.known = {
            "swap_colors": Known(True, "RoboTwin hands RGB to OpenCV's encoder, which takes it for BGR")
            if self.was_jpeg
            else Known(None, "the frames are not JPEG, as RoboTwin's own are"),
            "action_offset": Known(1, "RoboTwin stores joint targets alone, and the next is the action"),
            "gripper": Known((1, 0), "RoboTwin's convention"),
        }

    def __len__(self) -> int:
        return len(self._files)

    def where(self, index: int) -> str:
        return str(self._files[index])

    def read(self, index: int) -> Episode:
        file = self._files[index]
        with reading(file):
            joints = _matrix(self._open(file), "joint_action/vector")

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            with reading(file):
                return _frames(_get(self._open(file), f"observation/{camera}/rgb"), steps, len(joints), file)

        return Episode(_robotwin_task(file), _wordings(file), joints, joints if self._with_state else None, frames)


def _robotwin_task(file: Path) -> str:
    return file.parent.parent.parent.name if file.parent.name == "data" else file.parent.name


def _wordings(file: Path) -> list[str]:
    """The unseen ones are kept for evaluation."""
    listing = file.parent.parent / "instructions" / f"{file.stem}.json"
    if not listing.exists():
        raise InputError(f"{listing} is missing. Copy RoboTwin's instructions/ folder too: it lies beside data/.")
    seen = read_json(listing).get("seen")
    if not (seen and isinstance(seen, list) and all(isinstance(wording, str) for wording in seen)):
        raise InputError(f'{listing} should list the instructions for training under "seen". Generate it again.')
    return seen
