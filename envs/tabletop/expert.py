"""A scripted expert that reads the simulator's state."""

import numpy as np

from . import world
from .env import STRIDE, TabletopEnv

_HOVER = 0.06  # the fingertips clear the blocks at this height


def expert_action(env: TabletopEnv) -> np.ndarray:
    *position, fingers = env.gripper
    gap = env.target - position
    off_centre = np.abs(gap[:2]).max()
    if fingers < world.BLOCK_HALF + 0.003 and off_centre < 0.015 and abs(gap[2]) < 0.02:
        return np.array([0, 0, 1, 1.0])
    closing = off_centre < 0.008 and gap[2] > -0.012
    if off_centre > 0.012:
        gap[2] = _HOVER - position[2]
    return np.append(np.clip(gap / STRIDE, -1, 1), 1 if closing else -1)
