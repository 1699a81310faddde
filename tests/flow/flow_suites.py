"""Suites for the tests of flow policies."""

import json
import os
from pathlib import Path

import gymnasium
import numpy as np

from vla_rl.envs.libero.suite import LiberoSuite
from vla_rl.envs.tabletop.suite import PLATFORM, TabletopSuite


class LikeLibero(TabletopSuite):
    """As on LIBERO, its expert says 1 for an open gripper and 0 for a closed one, and its simulator takes -1 and 1."""

    platform = PLATFORM.model_copy(
        update={"gripper_dims": [3], "gripper_open": -1.0, "gripper_closed": 1.0, "gripper_binary": True}
    )

    def expert(self, env, rng):
        act = super().expert(env, rng)
        return lambda: tuple(np.append(action[:3], action[3] <= 0) for action in act())


class _Logged(gymnasium.Wrapper):
    def step_chunk(self, actions):
        result = self.env.step_chunk(actions)
        with Path(os.environ["ACTION_LOG"]).open("a") as log:
            print(json.dumps([np.asarray(actions).tolist(), result[0]["proprio"].tolist()]), file=log)
        return result


class LoggedLibero(LiberoSuite):
    """libero_goal. It appends each executed chunk, and the state after it, to the file $ACTION_LOG."""

    name = "libero_goal"

    def make_env(self, task, cameras):
        return _Logged(super().make_env(task, cameras))
