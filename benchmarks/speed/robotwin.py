"""A RoboTwin chunk of 25 recorded actions, for a policy that reads the head camera.

The stock loop is RoboTwin's `take_action` for each action, or RLinf's one motion a chunk, and then one `get_obs`, which
renders every camera. RoboTwin's own policies call that after every action, so this favours the stock loop. So does
timing its paths with our replacement for mplib, which caches its results.
Both sides run the same scene in turn, in this process. Setting it up and its first frame are outside the timing.
"""

import json
import tarfile
import tempfile
import time
from collections.abc import Callable
from statistics import median

import numpy as np

from benchmarks.speed.reference_data import shared
from benchmarks.speed.rows import Row
from vla_rl.envs.robotwin.env import RoboTwinEnv

EPISODE = "place_container_plate-demo_clean-aloha-100000"
CHUNK, CHUNKS = 25, 3
MODES = {"per_action": "action by action", "spline": "as one motion"}


def ours(env: RoboTwinEnv, chunk: np.ndarray) -> np.ndarray:
    return env.step_chunk(chunk)[0]["images"]["head_camera"]


def stock(env: RoboTwinEnv, chunk: np.ndarray) -> np.ndarray:
    """The env only sets the scene up, and provides its working folder and random state."""
    task = env.task
    task.step_lim = env.max_steps
    with env._running():
        if env.chunk_mode == "spline":
            task.gen_sparse_reward_data(chunk)
        else:
            for action in chunk:
                task.take_action(action)
        return type(task).get_obs(task)["observation"]["head_camera"]["rgb"]


def run(env: RoboTwinEnv, step: Callable, golden: dict, chunks: int) -> tuple[float, list[np.ndarray]]:
    """Seconds per chunk; and after each chunk the frame, the joints and the objects' poses."""
    env.reset(seed=golden["seed"])
    seconds, trace = 0.0, []
    for chunk in np.reshape(golden["actions"][: CHUNK * chunks], (chunks, CHUNK, -1)):
        began = time.perf_counter()
        frame = step(env, chunk)
        seconds += time.perf_counter() - began
        poses = [thing.get_pose().to_transformation_matrix() for thing in env.task.scene.get_all_actors()]
        trace += [frame, env.task.robot.left_entity.get_qpos(), np.array(poses)]
    return seconds / chunks, trace


def compare(golden: dict, root: str, mode: str, repeats: int, chunks: int) -> Row:
    scene = (golden["task"], golden["config"], golden["embodiment"], None, mode)
    pairs = []
    with RoboTwinEnv(*scene, cameras=["head_camera"], root=root) as env, RoboTwinEnv(*scene, root=root) as whole:
        for _ in range(repeats):
            (fast, found), (slow, expected) = run(env, ours, golden, chunks), run(whole, stock, golden, chunks)
            assert all(map(np.array_equal, found, expected)), "the states or the frames differ"
            pairs.append((fast, slow))
    fast, slow = map(median, zip(*pairs, strict=True))
    return Row(
        f"A RoboTwin chunk {MODES[mode]}, against the stock loop with all cameras",
        [slow / fast for fast, slow in pairs],
        at_least=2,
        detail=f"{fast:.2f} s against {slow:.2f} s, shader `{env.shader}`",
    )


def measure(repeats: int, chunks: int = CHUNKS) -> list[Row]:
    golden = json.loads(shared("robotwin", "golden", f"{EPISODE}.json").read_text())
    with tempfile.TemporaryDirectory() as root:
        with tarfile.open(shared("robotwin", "assets", "robotwin_assets.tar.xz")) as assets:
            assets.extractall(root, filter="data")
        return [compare(golden, root, mode, repeats, chunks) for mode in MODES]
