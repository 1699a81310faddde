"""RoboTwin's HDF5 files, one per episode, in its two layouts."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.config.files import read_json
from vla_rl.demonstrations import hdf5_arrays as h5
from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.source import Known, open_image, reading
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA

_RGB_MARK = b"XPL-RGB1"  # a JPEG comment. Without it, RGB was handed to OpenCV's encoder, which takes it for BGR
_LISTINGS = ("instructions", "instruction")  # folders beside data/
_ROBOTS = re.compile(r"aloha.agilex|arx.x5|franka|piper|ur5", re.IGNORECASE)


class RoboTwin(h5.FilePerEpisode):
    """<task>/<config>/data/episode<N>.hdf5, with joint_action/ and observation/."""

    format = "RoboTwin HDF5"
    platform = ALOHA
    where_instructions_are = "RoboTwin's are in the instructions/ folder beside data/, or in each file's instructions"
    frames_path = "observation/{}/rgb"
    _offset = Known(1, "RoboTwin stores only joint targets, so the action is the next row's")
    _plain_pixels = Known(None, "RoboTwin writes JPEG frames, and these are not JPEG")

    def __init__(
        self, path: Path, files: Sequence[Path], opened: Callable[[Path], Any], with_state: bool, detect_colors: bool
    ) -> None:
        super().__init__(files, opened)
        self._with_state = with_state
        tasks = {_task(file) for file in files}
        self.name = tasks.pop() if len(tasks) == 1 else path.name
        self.robot = _only_robot(files)
        with reading(files[0]):
            root = opened(files[0])
            names = h5.members(root, self.frames_path.partition("/")[0])
            self.cameras = [name for name in names if h5.has(root, self.frames_path.format(name))]
            arrays = [h5.array_at(root, self.frames_path.format(camera)) for camera in self.cameras]
            self.was_jpeg = all(h5.is_jpeg(array, files[0]) for array in arrays)
        swap = Known(True, "RoboTwin stored them swapped, except in JPEGs that it marks as RGB, which stay as they are")
        if not self.was_jpeg:
            swap = Known(None, "the frames are PNG files") if any(map(h5.is_encoded, arrays)) else self._plain_pixels
        elif detect_colors:
            self._decode = _decode_swapped
        self.known = {
            "turn_images": Known(False, "RoboTwin stores them upright"),
            "swap_colors": swap,
            "action_offset": self._offset,
            "gripper": Known((1, 0), "RoboTwin's convention"),
        }

    def read(self, index: int) -> Episode:
        with reading(file := self._files[index]):
            actions, state = self._joints(self._open(file))
            texts = _instructions_beside(file) or _instructions_inside(self._open(file))
        return Episode(_task(file), texts, actions, state, partial(self._frames, file, len(actions)))

    def _joints(self, root: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The actions and the states."""
        parts = ["left_arm", "left_gripper", "right_arm", "right_gripper"]
        names = ["vector"] if h5.has(root, "joint_action/vector") else parts
        joints = h5.read_joined(root, [f"joint_action/{name}" for name in names])
        return joints, joints if self._with_state else None


class RoboTwinPairs(RoboTwin):
    """<config>/<task>/<robot>/data/episode_<N>.hdf5, with state/, action/ and vision/. XPolicyLab defines it."""

    format = "RoboTwin HDF5, XPolicyLab's layout"
    frames_path = "vision/{}/colors"
    _offset = Known(0, "this layout pairs each state with its action")
    _plain_pixels = Known(False, "this layout stores plain pixels as RGB")

    def _joints(self, root: Any) -> tuple[np.ndarray, np.ndarray | None]:
        arms = [""] if h5.has(root, "action/arm_joint_states") else ["left_", "right_"]
        names = [f"{arm}{part}_joint_states" for arm in arms for part in ("arm", "ee")]
        actions = h5.read_joined(root, [f"action/{name}" for name in names])
        return actions, h5.read_joined(root, [f"state/{name}" for name in names]) if self._with_state else None


def _task(file: Path) -> str:
    return file.parent.parent.parent.name if file.parent.name == "data" else file.parent.name


def _only_robot(files: Sequence[Path]) -> str | None:
    """Several of RoboTwin's robots have 14 joints, and only the folder's name tells them apart."""
    robots = {
        re.sub(r"[^a-z0-9]", "_", robot[0].lower()): file.parent.parent
        for file in files
        if file.parent.name == "data" and (robot := _ROBOTS.search(file.parent.parent.name))
    }
    if len(robots) > 1:
        folders = " and ".join(map(str, robots.values()))
        raise InputError(f"{folders} hold episodes of different robots. Name a folder that holds only one robot's.")
    return next(iter(robots), None)


def _decode_swapped(content: bytes, what: object) -> np.ndarray:
    """Always returns BGR, which is swapped back later. One data set can hold both marked and unmarked frames."""
    image = open_image(content, what)
    marked = ("COM", _RGB_MARK) in getattr(image, "applist", ())
    return np.asarray(image.convert("RGB"))[..., :: -1 if marked else 1]


def _instructions_beside(file: Path) -> list[str]:
    """From the JSON file beside data/. Those under "unseen" are reserved for evaluation."""
    for folder in _LISTINGS:
        if (listing := file.parent.parent / folder / f"{file.stem}.json").exists():
            seen = read_json(listing).get("seen")
            if not (isinstance(seen, list) and all(isinstance(text, str) for text in seen)):
                raise InputError(f'{listing} should list the training instructions under "seen". Generate it again.')
            return seen
    return []


def _instructions_inside(root: Any) -> list[str]:
    texts = h5.read_texts(root, "instructions") or h5.read_texts(root, "instruction")
    if len(texts) == 1 and re.match(r'\s*\[\s*["\]]', texts[0]):
        return [text for text in json.loads(texts[0]) if isinstance(text, str)]
    return texts
