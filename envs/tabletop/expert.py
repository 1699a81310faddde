"""A scripted expert that reads the simulator's state."""

import numpy as np

from . import world
from .env import STRIDE, StackEnv, TabletopEnv

_HOVER = 0.06  # the fingertips clear the blocks at this height
_CARRY = 0.08  # a grasped block clears the others at this height
_OPEN, _CLOSE = -1.0, 1.0


def expert_action(env: TabletopEnv) -> np.ndarray:
    *position, fingers = env.gripper
    gap = env.target - position
    off_centre = np.abs(gap[:2]).max()
    if fingers < world.BLOCK_HALF + 0.003 and off_centre < 0.015 and abs(gap[2]) < 0.02:
        return _place(env) if isinstance(env, StackEnv) else np.array([0, 0, 1, _CLOSE])
    closing = off_centre < 0.008 and gap[2] > -0.012
    if off_centre > 0.012:
        gap[2] = _HOVER - position[2]
    return _move(gap, _CLOSE if closing else _OPEN)


def _place(env: StackEnv) -> np.ndarray:
    gap, height = env.base - env.target, env.target[2]
    gap[2] += 2 * world.BLOCK_HALF
    if np.abs(gap[:2]).max() < 0.01:
        return _move(gap, _OPEN if gap[2] > -0.008 else _CLOSE)
    gap[2] = _CARRY - height
    if height < 2.5 * world.BLOCK_HALF:
        gap[:2] = 0
    return _move(gap, _CLOSE)


def _move(gap: np.ndarray, gripper: float) -> np.ndarray:
    return np.append(np.clip(gap / STRIDE, -1, 1), gripper)
