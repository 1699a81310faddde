"""Determines a data set's conventions, from the settings, the format or the data, and converts its episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations.base import FAILED, UNLABELLED, Episode
from vla_rl.demonstrations.cameras import find_camera, main_first, match_cameras
from vla_rl.demonstrations.source import Known, Source
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA, LIBERO, RobotPlatform

_MEASURED_EPISODES = 8
_STILL = 1e-4  # OpenVLA's bound on the movement of a no-op
_SAME_END = 0.05  # of the gripper's range
_OVERSHOOT = 0.25  # of the gripper's range: teleoperation passes the ends a little

# What is true of a simulator's data in any format, by the platform's main camera.
_OF_SIMULATOR = {
    LIBERO.cameras[0]: {
        "turn_images": Known(
            None,
            "LIBERO renders upside down, and only some conversions rotate its frames. Rotated frames show the text on "
            "objects in mirror writing: if it reads normally, also set demos.mirror_images=true",
        ),
        "drop_noops": Known(True, "a policy that learns LIBERO's pauses stalls in them"),
    },
    ALOHA.cameras[0]: {"swap_colors": Known(None, "some conversions of RoboTwin's data swap red and blue")},
}
_USUAL = {  # unless the format or the simulator has its own convention
    "turn_images": Known(False, "the format's frames are upright. demos.turn_images changes that"),
    "swap_colors": Known(False, "the format's frames are RGB. demos.swap_colors changes that"),
    "action_offset": Known(0, "the format pairs them so. demos.action_offset changes that"),
}
_QUESTIONS = {
    "turn_images": "Are the frames upside down? {why}. Set demos.turn_images=true if they are, or else false.",
    "swap_colors": "Are red and blue swapped? {why}. Set demos.swap_colors=true if they are, or else false.",
    "action_offset": (
        "Was each observation recorded after the action in its row? {why}. "
        "Set demos.action_offset=1 if it was, or 0 if it was recorded before."
    ),
}
_NOTES = {  # when a convention is off, and when it is on
    "turn_images": ("Frames are not rotated", "Frames are rotated by 180 degrees"),
    "swap_colors": ("Colours are as stored", "Red and blue are swapped back"),
    "action_offset": ("Each observation goes with the action in its row", "Each observation goes with the next action"),
    "drop_noops": ("No-ops are kept", "No-ops are left out"),
}


class Converted:
    """A source as `Demonstrations`. An unknown convention adds to `questions`, and that data is left as stored."""

    def __init__(self, source: Source, settings: DemoSettings, platform: RobotPlatform | None) -> None:
        self.source, self._settings = source, settings
        self.name, self.was_jpeg = source.name, source.was_jpeg
        self.where_instructions_are = source.where_instructions_are
        self.notes = list(source.notes)
        self.questions: list[str] = []
        first = source.read(0)
        self._sizes = _sizes(first)
        if platform is None and source.platform and not self._mismatch(source.platform):
            platform = source.platform
        if platform and (mismatch := self._mismatch(platform)):
            raise InputError(f"{settings.path} does not fit the platform {platform.name}: {mismatch}")
        self.platform = platform
        self.gripper_dims = list(platform.gripper_dims if platform else source.converted_dims or ())
        self._has_proprio = bool(self._sizes[1] and (platform is None or platform.proprio_size))

        self._stored_camera = self._resolve_cameras()
        self.cameras: Sequence[str] = list(self._stored_camera)
        self._known = {**_USUAL, **_OF_SIMULATOR.get(platform.cameras[0] if platform else "", {}), **source.known}
        self._rotate, self._swap = self._resolve("turn_images"), self._resolve("swap_colors")
        self._offset, self._drop_noops = int(self._resolve("action_offset")), self._resolve("drop_noops")
        if settings.mirror_images:
            self.notes.append("Left and right are swapped: demos.mirror_images=true.")
        self._gripper = self._resolve_gripper()
        self.gripper_is_known = self._gripper is not None or source.converted_dims is not None
        if platform and platform.gripper_raw:
            ends = f"{platform.gripper_open:g} for open and {platform.gripper_closed:g} for closed"
            self.notes.append(f"The policy learns the simulator's own gripper action, so it is then given {ends}.")
        if source.failed:
            self.notes.append(f"Left out: {source.failed:,} episodes that {FAILED}.")

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Episode:
        index = range(len(self))[index]
        stored = self._read(index)
        given = self._settings.instruction
        own = [text for text in stored.instructions if text.strip()]
        # What vla-rl recorded has the prompt that its env gave, even an empty one.
        needs_label = not (given or self._settings.keep_unlabelled or self.source.converted_dims is not None)
        left_out = stored.left_out or (UNLABELLED if needs_label and not own else None)
        actions = np.array(stored.actions[:0] if left_out else stored.actions[self._offset :], np.float32)
        rows = np.arange(len(actions))
        if self._drop_noops:
            rows = rows[~_noops(actions, self.gripper_dims)]
            actions = actions[rows]
        if self._gripper:
            actions[:, self.gripper_dims] = self._opening(actions[:, self.gripper_dims], index, *self._gripper)
        if self.platform:
            actions = self.platform.convert(actions, self.platform.of_data)

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            images = stored.frames(self._stored_camera[camera], rows[list(steps)].tolist())
            rotate, swap = -1 if self._rotate else 1, -1 if self._swap else 1
            across = -rotate if self._settings.mirror_images else rotate
            return [np.ascontiguousarray(image[::rotate, ::across, ::swap]) for image in images]

        proprio = stored.proprio[rows].astype(np.float32) if self._has_proprio and stored.proprio is not None else None
        return Episode(stored.task or given or "", own or [given or ""], actions, proprio, frames, left_out)

    def _read(self, index: int) -> Episode:
        stored = self.source.read(index)
        problem = None
        if _sizes(stored) != self._sizes:
            problem = f"its action and state have {_sizes(stored)} numbers, and the first episode's have {self._sizes}"
        elif stored.proprio is not None and len(stored.proprio) != len(stored.actions):
            problem = f"it has {len(stored.actions)} actions and {len(stored.proprio)} states"
        for part, values in (("action", stored.actions), ("state", stored.proprio if self._has_proprio else None)):
            if values is not None and not (finite := np.abs(values) <= np.finfo(np.float32).max).all():
                problem = f"its {part} is NaN or infinite at step {finite.all(axis=1).argmin()}"
        if problem:
            raise InputError(f"Cannot use {self.source.where(index)}: {problem}. Fix or remove that episode.")
        return stored

    def _mismatch(self, platform: RobotPlatform) -> str | None:
        action_size, proprio_size = self._sizes
        if action_size != platform.action_size:
            return f"its actions have {action_size} numbers, not {platform.action_size}. Name the data's own platform."
        if proprio_size and platform.proprio_size and proprio_size != platform.proprio_size:
            return (
                f"its state has {proprio_size} numbers, not {platform.proprio_size}. "
                "Name the right keys in demos.state, or read no state with demos.state=[]."
            )
        if self.source.converted_dims is not None and list(self.source.converted_dims) != platform.gripper_dims:
            return (
                f"it was recorded with gripper_dims={self.source.converted_dims}, not {platform.gripper_dims}. "
                "Name the platform that it was recorded with."
            )
        return None

    def _resolve_cameras(self) -> dict[str, str]:
        stored, wanted = self.source.cameras, self.platform.cameras if self.platform else None
        if not stored:
            raise InputError(f"{self._settings.path} has no colour camera, and a policy learns from images.")
        if self._settings.cameras:
            keys = [find_camera(name, stored) for name in self._settings.cameras]
            if wanted and len(keys) > len(wanted):
                raise InputError(f"demos.cameras has more cameras than the platform's {', '.join(wanted)}. Drop some.")
        else:
            keys = match_cameras(wanted, stored) if wanted else main_first(stored)
        if wanted and not keys:
            self.questions.append(
                f"Which camera is the platform's {wanted[0]}? The data has {', '.join(stored)}. "
                f"List them in demos.cameras, in the order of the platform's: {', '.join(wanted)}."
            )
            keys, wanted = main_first(stored), None
        cameras = dict(zip(wanted or keys, keys, strict=False))
        if wanted and list(cameras) != keys:
            self.notes.append(f"Cameras: {', '.join(f'{name} is {key}' for name, key in cameras.items())}.")
        if unused := [key for key in stored if key not in keys]:
            self.notes.append(f"Not read: {', '.join(unused)}. demos.cameras chooses the cameras.")
        return cameras

    def _resolve(self, key: str) -> Any:
        given = getattr(self._settings, key)
        known = self._known.get(key) if given is None else Known(given, f"demos.{key}={str(given).lower()}")
        if known is None:
            return False
        if known.value is None:
            self.questions.append(_QUESTIONS[key].format(why=known.why[0].upper() + known.why[1:]))
            return False
        self.notes.append(f"{_NOTES[key][known.value]}: {known.why}.")
        return known.value

    def _resolve_gripper(self) -> tuple[float, float] | None:
        """The stored actions for open and for closed, unless they need no change."""
        given = (self._settings.gripper_open, self._settings.gripper_closed)
        if not self.gripper_dims:
            if None not in given:
                raise InputError("demos.gripper_open needs a platform with gripper_dims. Name one, or drop the key.")
            self.notes.append("Actions are as stored: no platform gives gripper_dims for them.")
            return None
        if None not in given:
            known = Known(given, "demos.gripper_open and demos.gripper_closed")
        elif self.source.converted_dims is not None or self.platform is None:
            self.notes.append("The gripper is as stored, 1 for open and 0 for closed: vla-rl recorded it so.")
            return None
        else:
            known = self._known.get("gripper") or self._measure_gripper(self.platform)
        if known.value is None:
            self.questions.append(
                f"Which action opens the gripper? {known.why}. Set demos.gripper_open and demos.gripper_closed."
            )
        else:
            opened, closed = known.value
            self.notes.append(f"The gripper's {opened:g} (open) becomes 1, and {closed:g} (closed) 0: {known.why}.")
        return known.value

    def _measure_gripper(self, platform: RobotPlatform) -> Known:
        """Uses the simulator's values only if the data spans exactly that range, and its episodes start open."""
        spread = np.unique(np.linspace(0, len(self) - 1, _MEASURED_EPISODES).astype(int)).tolist()
        episodes = (episode for episode in map(self._read, spread) if len(episode.actions) and not episode.left_out)
        tracks = [episode.actions[:, self.gripper_dims] for episode in episodes]
        if not tracks:
            return Known(None, "The episodes that were measured are empty")
        low, high = min(track.min() for track in tracks), max(track.max() for track in tracks)
        start = np.median([track[0] for track in tracks])
        opened, closed = ends = platform.gripper_open, platform.gripper_closed
        if np.allclose([low, high, start], [*sorted(ends), opened], rtol=0, atol=_SAME_END * abs(opened - closed)):
            return Known(ends, "the data spans the simulator's range, and its episodes start open")
        return Known(
            None,
            f"The data runs from {low:g} to {high:g} and its episodes start at {start:g}, "
            f"where the simulator opens at {opened:g} and closes at {closed:g}",
        )

    def _opening(self, stored: np.ndarray, index: int, opened: float, closed: float) -> np.ndarray:
        opening = (stored - closed) / (opened - closed)
        if (outside := np.abs(opening - 0.5) > 0.5 + _OVERSHOOT).any():
            raise InputError(
                f"The gripper's action is {stored[outside][0]:g} in {self.source.where(index)}, outside {opened:g} "
                f"(open) to {closed:g} (closed). Set demos.gripper_open and demos.gripper_closed to the data's values."
            )
        return opening.clip(0, 1) + 0.0  # and not -0.0


def _sizes(episode: Episode) -> tuple[int, int]:
    return episode.actions.shape[1], 0 if episode.proprio is None else episode.proprio.shape[1]


def _noops(actions: np.ndarray, gripper_dims: list[int]) -> np.ndarray:
    """OpenVLA's rule: no movement, and no change of the gripper. Before the first movement, the gripper is ignored."""
    still = np.linalg.norm(np.delete(actions, gripper_dims, axis=1), axis=1) < _STILL
    gripper = actions[:, gripper_dims]
    unchanged = (np.diff(gripper, axis=0, prepend=gripper[:1]) == 0).all(axis=1)
    return still & (unchanged | np.logical_and.accumulate(still))
