"""Replaces cuRobo and mplib. Joint targets need no motion planner, only a time parameterisation of the path."""

import functools
from typing import Any

import numpy as np


class Timing:
    """Has the two methods of RoboTwin's planners that a policy's episode calls, under their names."""

    def __init__(self, *_: Any) -> None:
        pass

    def plan_grippers(self, now: float, target: float) -> dict[str, Any]:
        steps = 200
        return {"num_step": steps, "per_step": (target - now) / steps, "result": np.linspace(now, target, steps)}

    def TOPP(self, path: np.ndarray, step: float, verbose: bool = False) -> tuple[Any, ...]:
        """The fastest trajectory along a spline, within mplib's default limits of 1 rad/s and 1 rad/s² per joint."""
        trajectory = _quickest(tuple(map(tuple, path)))
        if trajectory is None:
            raise RuntimeError("This path cannot be timed.")
        times = np.linspace(0, trajectory.duration, int(trajectory.duration / step))
        return times, *(trajectory(times, order) for order in range(3)), trajectory.duration


@functools.lru_cache(maxsize=8)
def _quickest(path: tuple[tuple[float, ...], ...]) -> Any:
    """An idle arm asks for the same path at every action."""
    import toppra

    spline = toppra.SplineInterpolator(np.linspace(0, 1, len(path)), np.array(path))
    algorithm = toppra.algorithm.TOPPRA(list(_limits(len(path[0]))), spline, parametrizer="ParametrizeConstAccel")
    return algorithm.compute_trajectory()


@functools.cache
def _limits(joints: int) -> tuple[Any, Any]:
    """Cached, because toppra spends a third of its time per path on formatting descriptions of these."""
    from toppra import constraint

    return constraint.JointVelocityConstraint(np.ones(joints)), constraint.JointAccelerationConstraint(np.ones(joints))
