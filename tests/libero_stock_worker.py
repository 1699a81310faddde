"""Fails unless vla-rl's LIBERO env and a new stock one give the same state and frame after the same actions."""

import sys

import gymnasium
import numpy as np
from numpy.testing import assert_array_equal

import vla_rl  # noqa: F401  (registers the env)
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero.assets import find_assets
from vla_rl.envs.libero.upstream import import_libero

SUITE, TASK = "libero_spatial", 4

if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else benchmark.FRAME_SIZE
    chunk = np.random.default_rng(0).uniform(-0.6, 0.6, (1, 7)).repeat(8, 0)
    with gymnasium.make("vla_rl/Libero-v0", suite=SUITE, task=TASK, cameras=["agentview"], frame_size=size) as made:
        env = made.unwrapped
        env.reset(seed=1)  # a used simulator must do as well as a new one
        env.step(np.ones(7))
        env.reset(seed=0, options={"trial": 0})
        frame, qpos = env.step_chunk(chunk)[0]["images"]["agentview"], env.data.qpos.copy()

        name = benchmark.task_names(SUITE)[TASK]
        file = str(benchmark.bddl_file(SUITE, name))
        stock = import_libero(find_assets()).OffScreenRenderEnv(
            bddl_file_name=file, camera_heights=size, camera_widths=size
        )
        stock.seed(0)
        stock.reset()
        stock.set_init_state(benchmark.initial_states(SUITE, name)[0])
        seen = [stock.step(action)[0] for action in [[0, 0, 0, 0, 0, 0, -1]] * 10 + list(chunk)][-1]
        assert_array_equal(qpos, stock.sim.data.qpos)
        assert_array_equal(frame, seen["agentview_image"][::-1, ::-1])
        stock.close()
    print("states and pixels are identical")
