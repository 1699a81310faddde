"""LIBERO's HDF5 files, one per task: as its create_dataset.py writes them, or as OpenVLA regenerates them."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.hdf5_arrays import array_at, find, members, read_frames, read_joined, read_matrix, read_texts
from vla_rl.demonstrations.libero_prompts import libero_prompt
from vla_rl.demonstrations.source import Known, Source, decode_image, in_natural_order, reading
from vla_rl.errors import InputError
from vla_rl.platforms import LIBERO, libero_instruction

_ORIGINAL_SIDE = 128  # of the frames that LIBERO published
_SENTENCE = re.compile(r"[a-z]+( [a-z]+){2,}")  # as every stock task's name is


class Libero(Source):
    format = "LIBERO HDF5"
    platform = LIBERO
    where_instructions_are = "LIBERO's are in the attribute problem_info, or in a file name such as open_the_box_demo"

    def __init__(
        self,
        path: Path,
        files: Sequence[Path],
        opened: Callable[[Path], Any],
        with_state: bool,
        name_is_instruction: bool,
        has_fallback: bool,  # the user gave demos.instruction
    ) -> None:
        self.name = path.name if path.is_dir() else task_of(path)
        self._open, self._with_state = opened, with_state
        may_guess = len(files) > 1 or not has_fallback
        self._episodes: list[tuple[Path, str]] = []
        self._instructions: dict[Path, str] = {}
        kinds = {}
        for file in files:
            with reading(file):
                data = find(opened(file), "data")
                demos = demo_names(opened(file))
                self._episodes += [(file, demo) for demo in demos]
                if demos:
                    self.cameras = [name for name in members(data, f"{demos[0]}/obs") if name.endswith("_rgb")]
                    kinds[_kind(data, array_at(data, f"{demos[0]}/obs/agentview_rgb"))] = file
                    self._instructions[file] = _instruction(data, task_of(file), name_is_instruction, may_guess)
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
                "rewritten": Known(None, "the files have the attributes of LIBERO's own, but another frame size"),
            }[kind],
        }
        if named := sum(text == libero_instruction(task_of(file)) for file, text in self._instructions.items()):
            self.notes = [f"The instruction is the file's name in {named} of {len(self._instructions)} files."]

    def __len__(self) -> int:
        return len(self._episodes)

    def where(self, index: int) -> str:
        file, demo = self._episodes[index]
        return f"{demo} of {file}"

    def read(self, index: int) -> Episode:
        file, demo = self._episodes[index]
        with reading(self.where(index)):
            data = find(self._open(file), "data")
            actions = read_matrix(data, f"{demo}/actions")
            parts = (f"{demo}/obs/ee_states", f"{demo}/obs/gripper_states")
            state = read_joined(data, parts) if self._with_state else None
            # robosuite's other convention is flipped vertically, which is undone first.
            upwards = -1 if read_texts(data, "macros_image_convention") == ["opencv"] else 1

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            with reading(self.where(index)):
                array = array_at(self._open(file), f"data/{demo}/obs/{camera}")
                return [frame[::upwards] for frame in read_frames(array, steps, len(actions), file, decode_image)]

        return Episode(task_of(file), [self._instructions[file]], actions, state, frames)


def demo_names(root: Any) -> list[str]:
    return sorted((name for name in members(root, "data") if name.startswith("demo_")), key=in_natural_order)


def task_of(file: Path) -> str:
    return file.stem.removesuffix("_demo")


def _kind(data: Any, frames: Any) -> str:
    if "problem_info" not in data.attrs:
        return "regenerated"
    return "original" if frames.shape[1:2] == (_ORIGINAL_SIDE,) else "rewritten"


def _instruction(data: Any, task: str, name_is_instruction: bool, may_guess: bool) -> str:
    """The prompt that `env.bddl` would give. If none is stored, the file name is used if it reads as a sentence."""
    named, recorded = libero_instruction(task), _recorded_instruction(data)
    if name_is_instruction and ("_" in task or not recorded):
        return named
    if recorded:
        return libero_prompt(task, recorded)
    return named if may_guess and _SENTENCE.fullmatch(named) else ""


def _recorded_instruction(data: Any) -> str:
    for bddl in read_texts(data, "bddl_file_content"):  # problem_info is in lower case, and this is not
        if language := re.search(r"\(\s*:language\s+([^)]*)\)", re.sub(r";.*", "", bddl), re.IGNORECASE):
            return language[1].strip()
    for info in read_texts(data, "problem_info"):
        text = json.loads(info).get("language_instruction") or ""
        if isinstance(text, list):  # of words, or of letters
            text = (" " if any(len(part) > 1 for part in text) else "").join(text)
        return text.strip('" ')
    return ""
