"""The suite of a robot that has no simulator. It is only for `vla-rl sft` on demonstrations."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.suite import Suite

NAME = "real_robot"
NO_SIMULATOR = (
    f"{NAME} has no simulator, so no episode can be run or scored. It is for `vla-rl sft` with demos.path and "
    "sft.evaluate=false. To run a policy on the robot, use `vla-rl serve`. For RL, add a suite: docs/new-robot.md."
)


class RealRobot(Suite):
    # A suite must have these three. The robot is model.platform, or the one that the checkpoint saved.
    platform = RobotPlatform(name="any", action_size=1, chunk_length=1, cameras=["any"])
    tasks = ("demonstrations",)
    default_max_steps = 1

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        return {name: {"sft.evaluate": False}}

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        raise InputError(NO_SIMULATOR)
