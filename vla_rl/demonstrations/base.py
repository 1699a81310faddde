"""Demonstrations as training sees them, whatever their format: every convention has been undone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

FAILED = "are marked as failed. demos.keep_failed=true reads them"
UNLABELLED = 'have no instruction. demos.instruction="..." gives them one'


@dataclass(frozen=True)
class Episode:
    """Action t is the one taken after observation t."""

    task: str
    instructions: Sequence[str]  # wordings of the task. At least one, except as a `Source` gives it
    actions: np.ndarray  # float32 [steps, action_size]. In the platform's gripper_dims, 1 is open and 0 closed
    proprio: np.ndarray | None  # float32 [steps, proprio_size]
    frames: Callable[[str, Sequence[int]], list[np.ndarray]]  # decodes a camera at these steps: upright uint8 RGB
    left_out: str | None = None  # FAILED or UNLABELLED. It then has no steps


class Demonstrations(Protocol):
    """Any episode can be read at any time, and only a bounded amount is kept of those read before."""

    name: str  # of the data set, and of its statistics
    cameras: Sequence[str]  # in the order of the platform's, main camera first
    was_jpeg: bool  # the frames have had the loss of the "jpeg" image step already
    notes: Sequence[str]  # the conventions that were applied, and why, a line each
    where_instructions_are: str  # for the error about data that has none

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Episode: ...


class Recording(NamedTuple):
    """An episode that was played here, in the conventions of `Episode`."""

    task: str
    instruction: str
    actions: np.ndarray
    proprio: np.ndarray | None
    frames: Mapping[str, Sequence[bytes]]  # PNG files, one a step, by the platform's camera names
    success: bool
