"""Demonstrations as training sees them, whatever their format: the format's conventions are already converted."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from vla_rl.errors import InputError

FAILED = "are marked as failed. demos.keep_failed=true reads them"
UNLABELLED = 'have no instruction. demos.instruction="..." gives them one'
_EMPTY = "have no step, or only no-ops. demos.drop_noops=false keeps those"


@dataclass(frozen=True)
class Episode:
    """Action t is the one taken after observation t."""

    task: str
    instructions: Sequence[str]  # phrasings of the task. At least one, except in an episode from a `Source`
    actions: np.ndarray  # float32 [steps, action_size]. The gripper is in the platform's convention
    proprio: np.ndarray | None  # float32 [steps, proprio_size]
    frames: Callable[[str, Sequence[int]], list[np.ndarray]]  # decodes a camera at these steps: upright uint8 RGB
    left_out: str | None = None  # FAILED or UNLABELLED. It then has no steps


class Demonstrations(Protocol):
    """Random access to episodes, in bounded memory."""

    name: str  # of the data set, and of its statistics
    cameras: Sequence[str]  # in the order of the platform's, main camera first
    was_jpeg: bool  # the frames are already JPEG-compressed, so the "jpeg" image transform is skipped
    notes: list[str]  # the conventions that were applied, and why; one line each
    where_instructions_are: str  # for the error about data that has none

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Episode: ...


class LeftOut:
    """Counts the episodes that are not trained on, by cause, so that none is dropped silently."""

    def __init__(self, data: Demonstrations) -> None:
        self._data = data
        self._causes: Counter[str] = Counter()

    def count(self, episode: Episode, shortest: int = 1) -> bool:
        """Whether this episode is left out, given the minimum number of steps."""
        if len(episode.actions) >= shortest:
            return False
        short = f"are shorter than a chunk of {shortest} actions. sft.pad_chunks=true trains on them"
        self._causes[episode.left_out or (short if len(episode.actions) else _EMPTY)] += 1
        return True

    def notes(self) -> list[str]:
        total = len(self._data)
        return [f"Left out: {count:,} of {total:,} episodes, which {cause}." for cause, count in self._causes.items()]

    def check_some_are_kept(self) -> None:
        if self._causes.total() == len(self._data):
            place = [f"{self._data.where_instructions_are}."] * (UNLABELLED in self._causes)
            raise InputError(" ".join([f"{self._data.name} has no episode to learn from.", *self.notes(), *place]))
