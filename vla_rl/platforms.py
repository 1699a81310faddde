"""What a policy and a simulator must agree on about a robot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from vla_rl import images


class Observation(NamedTuple):
    """One input to a policy."""

    images: np.ndarray  # uint8 [cameras, size, size, 3], after the platform's image steps
    proprio: np.ndarray | None  # in the simulator's units
    instruction: str


@dataclass(frozen=True)
class RobotPlatform:
    name: str
    action_size: int
    chunk_length: int  # actions that one policy call returns
    proprio_size: int
    cameras: tuple[str, ...]  # a policy with n images reads the first n
    image_size: int = 224
    image_steps: tuple[str, ...] = ()  # names in `images.STEPS`
    bounds: Literal["quantiles", "min_max"] = "quantiles"  # which statistics map to -1 and 1
    gripper: Literal["as_is", "libero"] = "as_is"

    def prepare_images(self, frames: Sequence[np.ndarray], preprocess: bool = True) -> np.ndarray:
        steps = self.image_steps if preprocess else ()
        return np.stack([images.prepare(frame, steps, self.image_size) for frame in frames])

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Turns a policy's unnormalised actions into the simulator's."""
        if self.gripper == "as_is":
            return actions
        # The policy says 1 for open and 0 for closed; LIBERO opens at -1 and closes at 1.
        return np.concatenate([actions[..., :-1], -np.sign(2 * actions[..., -1:] - 1)], axis=-1)


LIBERO = RobotPlatform(
    "libero",
    action_size=7,
    chunk_length=8,
    proprio_size=8,
    cameras=("agentview", "robot0_eye_in_hand"),
    image_steps=("jpeg", "lanczos", "center_crop"),
    gripper="libero",
)
ALOHA = RobotPlatform(
    "aloha",
    action_size=14,
    chunk_length=25,
    proprio_size=14,
    cameras=("head_camera", "left_camera", "right_camera"),
    image_steps=("center_crop",),  # as SimpleVLA-RL, which published this platform's token-head checkpoints
    bounds="min_max",
)
