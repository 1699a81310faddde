"""Faults that a simulator does not report itself."""

import math
import sys
from typing import Any

import gymnasium
import numpy as np
import psutil

from vla_rl.utils.failures import SimulatorFault
from vla_rl.utils.limits import GIB


def check_state(env: gymnasium.Env, observation: dict[str, Any], reward: float = 0.0) -> None:
    proprio = observation.get("proprio")
    if not math.isfinite(reward) or (proprio is not None and not np.isfinite(proprio).all()):
        raise SimulatorFault("nan", f"gave a state that is not finite (reward {reward}, proprio {proprio})")
    # After a NaN, MuJoCo silently resets itself. Only a warning counter shows it.
    mujoco, data = sys.modules.get("mujoco"), getattr(env.unwrapped, "data", None)
    if mujoco and isinstance(data, mujoco.MjData):
        counts = data.warning.number
        for quantity in ("QPOS", "QVEL", "QACC"):
            if counts[int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{quantity}"))]:
                raise SimulatorFault("nan", f"became unstable: MuJoCo found NaN or a huge value in {quantity}")


class MemoryWatch:
    """Detects leaks. The baseline is the end of the first episode, when the simulator and renderer are loaded."""

    def __init__(self, limit_gib: float) -> None:
        self._limit_gib = limit_gib
        self._process = psutil.Process()
        self._baseline: int | None = None

    def episode_ended(self) -> None:
        self._baseline = self._baseline or self._process.memory_info().rss

    def check(self) -> None:
        if self._baseline and (grown := (self._process.memory_info().rss - self._baseline) / GIB) > self._limit_gib:
            raise SimulatorFault("leak", f"had grown by {grown:.1f} GiB since its first episode")
