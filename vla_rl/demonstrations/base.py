"""Demonstrations as training sees them, whatever their format: the format's conventions are already converted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

FAILED = "are marked as failed. demos.keep_failed=true reads them"
UNLABELLED = 'have no instruction. demos.instruction="..." gives them one'


@dataclass(frozen=True)
class Episode:
    """Action t is the one taken after observation t."""

    task: str
    instructions: Sequence[str]  # phrasings of the task. At least one, except in an episode from a `Source`
    actions: np.ndarray  # float32 [steps, action_size]. In the platform's gripper_dims, 1 is open and 0 closed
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
