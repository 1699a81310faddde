"""The HDF5 files that ALOHA's and ACT's scripts record, one per episode."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.hdf5_arrays import FilePerEpisode, array_at, has, is_jpeg, members, read_matrix, read_texts
from vla_rl.demonstrations.source import INSTRUCTION_KEY, Known, reading
from vla_rl.errors import InputError

_IMAGES, _STATE = "observations/images", "observations/qpos"


class Aloha(FilePerEpisode):
    """<task>/episode_<N>.hdf5. Many robots are recorded in this layout, so it implies no platform."""

    format = "ALOHA HDF5"
    where_instructions_are = "ALOHA's scripts record none, and no file has text such as language_instruction"
    frames_path = _IMAGES + "/{}"

    def __init__(self, path: Path, files: Sequence[Path], opened: Callable[[Path], Any], with_state: bool) -> None:
        super().__init__(files, opened)
        self.name = (path if path.is_dir() else path.parent).name
        with reading(files[0]):
            root = opened(files[0])
            self.cameras = [name for name in members(root, _IMAGES) if "depth" not in name]
            self.was_jpeg = all(is_jpeg(array_at(root, f"{_IMAGES}/{camera}"), files[0]) for camera in self.cameras)
            self._with_state = with_state and has(root, _STATE)
            self.notes = ["Not read: base_action, which moves Mobile ALOHA's base."] if has(root, "base_action") else []
        self.known = {"swap_colors": Known(None, "tools that write this layout differ, and OpenCV's order is BGR")}

    def read(self, index: int) -> Episode:
        with reading(file := self._files[index]):
            root = self._open(file)
            actions = read_matrix(root, "action")
            state = read_matrix(root, _STATE) if self._with_state else None
            texts = _instructions(root, len(actions), file)
        task = texts[0] if len(texts) == 1 else file.parent.name
        return Episode(task, texts, actions, state, partial(self._frames, file, len(actions)))


def _instructions(root: Any, steps: int, file: Path) -> list[str]:
    """From the first usual key that has any: one text, a list of phrasings, or a text for each step."""
    for key in sorted(filter(INSTRUCTION_KEY.fullmatch, [*root, *root.attrs])):
        if texts := [text for text in read_texts(root, key) if text.strip()]:
            if len(texts) > 1 and has(root, key) and len(array_at(root, key)) == steps:
                raise InputError(f"The task changes during {file}. Split it into an episode for each.")
            return texts
    return []
