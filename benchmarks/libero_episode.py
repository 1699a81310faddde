"""The cost of one LIBERO episode: vla-rl's env against stock hf-libero driven step by step.

Both play the same actions from the same start, in turn, in this process. vla-rl keeps its simulator and draws one
camera once a chunk of 8. The stock env draws its two cameras at every step. Imports and numba's compilation are
left out of both. Exits with 1 if any state, or any frame at the end of a chunk, differs.
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

import gymnasium
import numpy as np

import vla_rl  # noqa: F401  (registers the env)
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero.assets import find_assets
from vla_rl.envs.libero.upstream import import_libero

CHUNK = 8
Trace = list[tuple[np.ndarray, np.ndarray]]  # qpos and the main camera's frame, at the end of each chunk
seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)


@contextlib.contextmanager
def timed(*names: str) -> Iterator[None]:
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    for name in names:
        seconds[name].append((time.process_time() - cpu, time.perf_counter() - wall))


def play_ours(env: gymnasium.Env, chunks: np.ndarray, trial: int) -> Trace:
    with timed("vla-rl"):
        env.reset(seed=0, options={"trial": trial})
        trace = []
        for chunk in chunks:
            seen = env.step_chunk(chunk)[0]
            trace.append((env.data.qpos.copy(), seen["images"]["agentview"]))
    return trace


def play_stock(suite: str, name: str, chunks: np.ndarray, trial: int) -> Trace:
    stock = import_libero(find_assets()).OffScreenRenderEnv
    with timed("stock, a new env each episode"):
        env = stock(bddl_file_name=str(benchmark.bddl_file(suite, name)), camera_heights=256, camera_widths=256)
        with timed("stock, without making the env"):
            env.seed(0)
            env.reset()
            env.set_init_state(benchmark.initial_states(suite, name)[trial])
            for _ in range(10):
                env.step([0, 0, 0, 0, 0, 0, -1])
            trace = []
            for chunk in chunks:
                seen = [env.step(action)[0] for action in chunk][-1]
                trace.append((env.sim.data.qpos.copy(), seen["agentview_image"][::-1, ::-1]))
    env.close()
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="libero_spatial")
    parser.add_argument("--task", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80, help="actions an episode, rounded down to whole chunks")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    suite, task = arguments.suite, arguments.task

    identical = True
    with gymnasium.make("vla_rl/Libero-v0", suite=suite, task=task, cameras=["agentview"], max_steps=10**6) as made:
        env = made.unwrapped
        env.reset(seed=1)
        env.step(np.ones(7))
        for trial in range(arguments.repeats):
            chunks = np.random.default_rng(trial).uniform(-0.6, 0.6, (arguments.steps // CHUNK, 1, 7)).repeat(CHUNK, 1)
            ours = play_ours(env, chunks, trial)
            stock = play_stock(suite, benchmark.task_names(suite)[task], chunks, trial)
            identical &= all(
                np.array_equal(a, b) for pair in zip(ours, stock, strict=True) for a, b in zip(*pair, strict=True)
            )

    print(f"{suite} task {task}, {arguments.steps} actions, median of {arguments.repeats} (lowest to highest ratio)")
    for name, samples in seconds.items():
        cells = []
        for column, clock in enumerate(("CPU", "wall")):
            ratios = [s[column] / base[column] for s, base in zip(samples, seconds["vla-rl"], strict=True)]
            cost = statistics.median(sample[column] for sample in samples)
            cells.append(
                f"{clock} {cost:5.1f} s {statistics.median(ratios):5.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
            )
        print(f"{name:<32}{'    '.join(cells)}")
    if not identical:
        raise SystemExit("states or pixels DIFFER")
    print("states and pixels are identical")


if __name__ == "__main__":
    main()
