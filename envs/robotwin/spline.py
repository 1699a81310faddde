"""How SimpleVLA-RL and RLinf execute a chunk: one motion through all its waypoints, with no stop at each.

Their policies were trained and scored on these dynamics, so the quirks are kept.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .timing import Timing

_PHYSICS_STEP = 1 / 250
_MOST_STEPS = 500
_STEPS_AT_REST = 50


@dataclass
class _Motion:
    side: str
    targets: list[tuple[np.ndarray, np.ndarray]]  # positions and velocities; none if the arm stays
    gripper: np.ndarray  # one value per physics step
    done: int = 0

    @property
    def progress(self) -> float:
        return self.done / len(self.gripper)

    def drive(self, robot: Any) -> None:
        if self.targets:
            robot.set_arm_joints(*self.targets[self.done], self.side)
        robot.set_gripper(self.gripper[self.done], self.side)
        self.done += 1


def execute_spline(task: Any, actions: np.ndarray) -> bool:
    """Returns whether the task succeeded, which is tested after every physics step."""
    robot = task.robot
    now = robot.get_left_arm_jointState(), robot.get_right_arm_jointState()
    paths = np.split(np.vstack([np.concatenate(now), actions]), [len(now[0])], axis=1)
    left, right = _plan("left", paths[0]), _plan("right", paths[1])
    while min(left.progress, right.progress) < 1:
        for arm, other in ((left, right), (right, left)):
            if arm.progress < 1 and arm.progress <= other.progress:
                arm.drive(robot)
        task.scene.step()
        if task.check_success():
            return True
    return False


def _plan(side: str, path: np.ndarray) -> _Motion:
    waypoints = [path[0, :-1]]
    for point in path[1:, :-1]:
        if np.abs(point - waypoints[-1]).max() > 1e-5:
            waypoints.append(point)
    if len(waypoints) == 1:
        waypoints.append(waypoints[0] + np.random.normal(0, 0.0002, len(waypoints[0])))
    try:
        _, positions, velocities, _, _ = Timing().TOPP(np.array(waypoints), _PHYSICS_STEP)
    except (RuntimeError, ValueError):  # RoboTwin holds an arm whose path cannot be timed
        positions = velocities = []
    # A long motion is subsampled but keeps its velocity targets, so it runs faster than it was timed.
    kept = np.linspace(0, len(positions) - 1, _MOST_STEPS).astype(int) if len(positions) > _MOST_STEPS else None
    targets = [(positions[i], velocities[i]) for i in (range(len(positions)) if kept is None else kept)]

    # The gripper's values are spread evenly over that time, wherever the arm is by then.
    shares = map(len, np.array_split(range(len(targets) or _STEPS_AT_REST), len(path) - 1))
    ramps = [np.linspace(a, b, n + 1)[1:] for a, b, n in zip(path[:-1, -1], path[1:, -1], shares, strict=True)]
    return _Motion(side, targets, np.concatenate(ramps))
