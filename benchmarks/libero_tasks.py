"""Loads every LIBERO task, and executes an action from a stored initial state and from a newly sampled one."""

import argparse

import gymnasium
import numpy as np

import vla_rl  # noqa: F401  (registers the env)
from vla_rl.envs.libero import benchmark


def check(suite: str, task: int) -> None:
    with gymnasium.make("vla_rl/Libero-v0", suite=suite, task=task, cameras=["agentview"]) as env:
        for options in ({"trial": 0}, None):
            _, info = env.reset(seed=task, options=options)
            observation, _, solved, _, _ = env.step(np.zeros(7))
            if solved or observation not in env.observation_space or observation["images"]["agentview"].std() < 10:
                raise SystemExit(f"{suite} task {task} starts solved, out of bounds or blank, with options={options}")
    print(f"{suite} {task}: {info['instruction']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="load only every nth task of each suite")
    every = parser.parse_args().every
    tasks = [(s, task) for s in benchmark.HORIZONS for task in range(0, len(benchmark.task_names(s)), every)]
    for suite, task in tasks:
        check(suite, task)
    print(f"{len(tasks)} tasks loaded")


if __name__ == "__main__":
    main()
