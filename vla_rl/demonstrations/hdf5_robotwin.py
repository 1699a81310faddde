"""RoboTwin's HDF5 files, one per episode, in its two layouts."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.config.demos import DemoSettings
from vla_rl.config.files import read_json
from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.hdf5_arrays import (
    array_at,
    has,
    is_encoded,
    is_jpeg,
    members,
    read_frames,
    read_joined,
    read_texts,
)
from vla_rl.demonstrations.source import Known, OpenFiles, Source, decode_image, open_image, reading
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA

_RGB_MARK = b"XPL-RGB1"  # a JPEG comment. Without it, RGB was handed to OpenCV's encoder, which takes it for BGR
_LISTINGS = ("instructions", "instruction")  # folders beside data/
_ROBOTS = re.compile(r"aloha.agilex|arx.x5|franka|piper|ur5", re.IGNORECASE)


class RoboTwin(Source):
    """<task>/<config>/data/episode<N>.hdf5, with joint_action/ and observation/."""

    format = "RoboTwin HDF5"
    platform = ALOHA
    where_instructions_are = "RoboTwin's are in the instructions/ folder beside data/, or in each file's instructions"
    _cameras_group, _frames_name = "observation", "rgb"
    _offset = Known(1, "RoboTwin stores joint targets alone, and the next is the action")
    _plain_pixels = Known(None, "the frames are not JPEG, as RoboTwin's own are")

    def __init__(self, files: Sequence[Path], opened: OpenFiles, settings: DemoSettings) -> None:
        assert settings.path
        self._files, self._open, self._with_state = files, opened, settings.state is None
        tasks = {_task(file) for file in files}
        self.name = tasks.pop() if len(tasks) == 1 else settings.path.name
        self.robot = _only_robot(files)
        with reading(files[0]):
            root = opened(files[0])
            self.cameras = [name for name in members(root, self._cameras_group) if has(root, self._frames_path(name))]
            arrays = [array_at(root, self._frames_path(camera)) for camera in self.cameras]
            self.was_jpeg = all(is_jpeg(array, files[0]) for array in arrays)
        swap = Known(True, "RoboTwin stored them swapped, except in JPEGs that it marks as RGB, which stay as they are")
        if not self.was_jpeg:
            swap = Known(None, "the frames are PNG files") if any(map(is_encoded, arrays)) else self._plain_pixels
        self._decode = _decode_swapped if self.was_jpeg and settings.swap_colors is None else decode_image
        self.known = {
            "turn_images": Known(False, "RoboTwin stores them upright"),
            "swap_colors": swap,
            "action_offset": self._offset,
            "gripper": Known((1, 0), "RoboTwin's convention"),
        }

    def __len__(self) -> int:
        return len(self._files)

    def where(self, index: int) -> str:
        return str(self._files[index])

    def read(self, index: int) -> Episode:
        file = self._files[index]
        with reading(file):
            actions, state = self._joints(self._open(file))
            wordings = _listed_wordings(file) or _own_wordings(self._open(file))

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            with reading(file):
                array = array_at(self._open(file), self._frames_path(camera))
                return read_frames(array, steps, len(actions), file, self._decode)

        return Episode(_task(file), wordings, actions, state, frames)

    def _frames_path(self, camera: str) -> str:
        return f"{self._cameras_group}/{camera}/{self._frames_name}"

    def _joints(self, root: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The actions and the states."""
        parts = ["left_arm", "left_gripper", "right_arm", "right_gripper"]
        names = ["vector"] if has(root, "joint_action/vector") else parts
        joints = read_joined(root, [f"joint_action/{name}" for name in names])
        return joints, joints if self._with_state else None


class RoboTwinPairs(RoboTwin):
    """<config>/<task>/<robot>/data/episode_<N>.hdf5, with state/, action/ and vision/. XPolicyLab defines it."""

    format = "RoboTwin HDF5, XPolicyLab's layout"
    _cameras_group, _frames_name = "vision", "colors"
    _offset = Known(0, "this layout pairs each state with its action")
    _plain_pixels = Known(False, "this layout stores plain pixels as RGB")

    def _joints(self, root: Any) -> tuple[np.ndarray, np.ndarray | None]:
        arms = [""] if has(root, "action/arm_joint_states") else ["left_", "right_"]
        names = [f"{arm}{part}_joint_states" for arm in arms for part in ("arm", "ee")]
        actions = read_joined(root, [f"action/{name}" for name in names])
        return actions, read_joined(root, [f"state/{name}" for name in names]) if self._with_state else None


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


def _decode_swapped(content: bytes, file: Path) -> np.ndarray:
    """With red and blue swapped, marked or not. Both kinds occur in one data set, and all are swapped back later."""
    image = open_image(content, file)
    marked = ("COM", _RGB_MARK) in getattr(image, "applist", ())
    return np.asarray(image.convert("RGB"))[..., :: -1 if marked else 1]


def _listed_wordings(file: Path) -> list[str]:
    """From the JSON file beside data/. Its unseen ones are kept for evaluation."""
    for folder in _LISTINGS:
        if (listing := file.parent.parent / folder / f"{file.stem}.json").exists():
            seen = read_json(listing).get("seen")
            if not (isinstance(seen, list) and all(isinstance(wording, str) for wording in seen)):
                raise InputError(
                    f'{listing} should list the instructions for training under "seen". Generate it again.'
                )
            return seen
    return []


def _own_wordings(root: Any) -> list[str]:
    texts = read_texts(root, "instructions") or read_texts(root, "instruction")
    if len(texts) == 1 and re.match(r'\s*\[\s*["\]]', texts[0]):
        return [text for text in json.loads(texts[0]) if isinstance(text, str)]
    return texts
