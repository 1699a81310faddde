"""The HDF5 files that ALOHA's and ACT's scripts record, one per episode."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.hdf5_arrays import array_at, has, is_jpeg, members, read_frames, read_matrix, read_texts
from vla_rl.demonstrations.source import INSTRUCTION_KEY, Known, OpenFiles, Source, reading
from vla_rl.errors import InputError

_IMAGES, _STATE = "observations/images", "observations/qpos"


class Aloha(Source):
    """<task>/episode_<N>.hdf5. Many robots' recorders write this layout, so it implies no platform."""

    format = "ALOHA HDF5"
    where_instructions_are = "ALOHA's scripts record none, and no file has text such as language_instruction"

    def __init__(self, files: Sequence[Path], opened: OpenFiles, settings: DemoSettings) -> None:
        assert settings.path
        self._files, self._open = files, opened
        self.name = (settings.path if settings.path.is_dir() else settings.path.parent).name
        with reading(files[0]):
            root = opened(files[0])
            self.cameras = [name for name in members(root, _IMAGES) if "depth" not in name]
            self.was_jpeg = all(is_jpeg(array_at(root, f"{_IMAGES}/{camera}"), files[0]) for camera in self.cameras)
            self._with_state = settings.state is None and has(root, _STATE)
            if has(root, "base_action"):
                self.notes = ["Not read: base_action, which moves Mobile ALOHA's base."]
        self.known = {"swap_colors": Known(None, "recorders of this layout differ, and OpenCV's order is BGR")}

    def __len__(self) -> int:
        return len(self._files)

    def where(self, index: int) -> str:
        return str(self._files[index])

    def read(self, index: int) -> Episode:
        file = self._files[index]
        with reading(file):
            root = self._open(file)
            actions = read_matrix(root, "action")
            state = read_matrix(root, _STATE) if self._with_state else None
            wordings = _wordings(root, len(actions), file)

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            with reading(file):
                return read_frames(array_at(self._open(file), f"{_IMAGES}/{camera}"), steps, len(actions), file)

        return Episode(wordings[0] if len(wordings) == 1 else file.parent.name, wordings, actions, state, frames)


def _wordings(root: Any, steps: int, file: Path) -> list[str]:
    """From the first usual key that has any: one text, a list of wordings, or a text for each step."""
    for key in sorted(filter(INSTRUCTION_KEY.fullmatch, [*root, *root.attrs])):
        if texts := [text for text in read_texts(root, key) if text.strip()]:
            if len(texts) > 1 and has(root, key) and len(array_at(root, key)) == steps:
                raise InputError(f"The task changes during {file}. Split it into an episode for each.")
            return texts
    return []
