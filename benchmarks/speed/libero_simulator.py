"""The LIBERO simulator alone, on the golden episodes: an action, a frame, an actor's memory, and a change of task.

Actions and frames are timed by CPU time, in turn with their references. The actor is a real one, under Ray.
"""

import itertools
import os
import resource
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray

from benchmarks.speed import libero_golden
from benchmarks.speed.rows import Row
from vla_rl.envs.libero import benchmark, gl
from vla_rl.envs.libero.assets import find_assets
from vla_rl.envs.libero.suite import LiberoSettings, LiberoSuite
from vla_rl.envs.libero.upstream import import_libero
from vla_rl.runtime.cluster import private_ray
from vla_rl.runtime.ray_worker import RayWorker
from vla_rl.runtime.worker import Launch
from vla_rl.suite import GPU_UUID_VARIABLE

CHUNK, SMALL, FRAMES_PER_EPISODE, GIB = 8, 128, 3, 2**30
Golden = dict[str, Any]


class Clock:
    """CPU seconds and counts, by name and repeat."""

    def __init__(self, repeats: int) -> None:
        self.seconds: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(repeats))
        self.counts: dict[str, int] = defaultdict(int)

    def time(self, name: str, repeat: int, work: Callable[..., Any], *arguments: Any) -> Any:
        began = time.process_time()
        result = work(*arguments)
        self.seconds[name][repeat] += time.process_time() - began
        self.counts[name] += 1
        return result

    def ratios(self, above: str, below: str) -> list[float]:
        return (self.seconds[above] / self.seconds[below]).tolist()

    def against(self, ours: str, reference: str) -> str:
        return " against ".join(f"{1000 * self.seconds[n].sum() / self.counts[n]:.1f} ms" for n in (ours, reference))


def measure(repeats: int) -> list[Row]:
    goldens = sorted(libero_golden.goldens(), key=lambda golden: golden["suite"])
    os.environ.update(gl.environment(gl.backend()))
    clock, errors = Clock(repeats), defaultdict(list)
    for golden in goldens:
        _time_actions(golden, clock, repeats)
        _time_frames(golden, clock, repeats, errors)

    def frame_row(words: str, ours: str, stock: str, **target: Any) -> Row:
        error = np.array(errors[ours])
        off = f"off by {error.mean():.1f} of 255 on average, and {(error.max(-1) > 16).mean():.1%} of pixels by over 16"
        detail = f"{clock.against(ours, stock)}; {off if error.any() else 'identical'}"
        return Row(f"A LIBERO frame, {words}: cheaper than stock", clock.ratios(stock, ours), detail=detail, **target)

    def action_row(fidelity: str, note: str, **target: Any) -> Row:
        pair, measure = (fidelity, f"bare {fidelity}"), f"A LIBERO action, {fidelity}, against bare `mj_step`"
        return Row(measure, clock.ratios(*pair), detail=f"{clock.against(*pair)}; {note}", **target)

    return [
        action_row("fast", f"all {len(goldens)} goldens keep their outcome", at_most=1.5),
        action_row("exact", "it repeats the solver as robosuite does"),
        frame_row(f"fast, at {SMALL} pixels", "fast small", "stock small", at_least=8),
        frame_row("fast, at 256 pixels", "fast frame", "stock frame"),
        frame_row("exact", "exact frame", "stock frame"),
        *_actor_rows(goldens, repeats),
    ]


def _start(env: Any, golden: Golden, fidelity: str = "exact") -> Any:
    return env.reset(seed=golden["env_seed"], options={"trial": golden["init_state_index"], "fidelity": fidelity})[0]


def _time_actions(golden: Golden, clock: Clock, repeats: int) -> None:
    """After each action, the reference replays the controls that the controller chose, from the same state."""
    import mujoco

    from vla_rl.envs.libero.env import LiberoEnv

    def replay() -> None:
        for control in env.simulation.controls:
            ctrl[:] = control
            mujoco.mj_step(model, bare)

    with LiberoEnv(golden["suite"], golden["task_id"], cameras=[], max_steps=len(golden["actions"])) as env:
        model, bare, whole = env.model, mujoco.MjData(env.model), mujoco.mjtState.mjSTATE_INTEGRATION
        ctrl, state = bare.ctrl, np.empty(mujoco.mj_stateSize(model, whole))
        for repeat, fidelity in itertools.product(range(repeats), ("exact", "fast")):
            _start(env, golden, fidelity)
            for action in golden["actions"]:
                mujoco.mj_getState(model, env.data, state, whole)
                mujoco.mj_setState(model, bare, state, whole)
                succeeded = clock.time(fidelity, repeat, env.step, action)[2]
                clock.time(f"bare {fidelity}", repeat, replay)
                assert fidelity == "exact" or np.array_equal(bare.qpos, env.data.qpos), "the reference diverged"
            if succeeded != bool(golden["success_step"]):
                raise SystemExit(f"{golden['task_name']} changed its outcome in the {fidelity} fidelity.")


def _time_frames(golden: Golden, clock: Clock, repeats: int, errors: dict[str, list[np.ndarray]]) -> None:
    """The stock env is put in our state, at moments that are spread over the episode."""
    import mujoco

    from vla_rl.envs.libero.cameras import Cameras
    from vla_rl.envs.libero.env import LiberoEnv

    env = LiberoEnv(golden["suite"], golden["task_id"], cameras=[], max_steps=len(golden["actions"]))
    cameras = Cameras(env.model, ["agentview"], env.simulation.visuals)
    bddl = str(benchmark.bddl_file(golden["suite"], golden["task_name"]))
    stock = import_libero(find_assets()).OffScreenRenderEnv(bddl_file_name=bddl, hard_reset=False)
    stock.env.reset()
    states = []
    _start(env, golden)
    for part in [[], *np.array_split(golden["actions"], FRAMES_PER_EPISODE)]:
        if len(part):
            env.step_chunk(part)
        states.append(env.data.qpos.copy())
    for name in ("body_pos", "body_quat", "site_rgba"):
        getattr(stock.sim.model, name)[:] = getattr(env.model, name)

    def render_stock(side: int) -> np.ndarray:
        stock.sim._render_context_offscreen.gl_ctx.make_current()
        return stock.sim.render(side, side, camera_name="agentview")[::-1, ::-1]

    def render_ours(side: int | None) -> np.ndarray:
        cameras.capture(env.data)
        return cameras.render("agentview", side)

    def render_all(state: np.ndarray, clock: Clock, repeat: int) -> dict[str, np.ndarray]:
        env.data.qpos[:] = stock.sim.data.qpos[:] = state
        mujoco.mj_forward(env.model, env.data)
        stock.sim.forward()
        small, large = (
            clock.time(f"stock {n}", repeat, render_stock, s) for n, s in (("small", SMALL), ("frame", 256))
        )
        ways = (("fast small", SMALL, small), ("fast frame", 256, large), ("exact frame", None, large))
        return {n: np.abs(clock.time(n, repeat, render_ours, side) - true.astype(np.int16)) for n, side, true in ways}

    render_all(states[0], Clock(1), 0)  # Mesa compiles its shaders
    for repeat in range(repeats):
        for state in states[1:]:
            for name, error in render_all(state, clock, repeat).items():
                errors[name].append(error)
    stock.close()
    cameras.close()
    env.close()


class Mover:
    """What an env actor does when it is given an episode of another task, up to the policy's first image."""

    def __init__(self) -> None:
        import vla_rl.env_actor.actor  # noqa: F401  (for its memory)

        self._env: Any = None

    def move(self, golden: Golden) -> None:
        suite = LiberoSuite(LiberoSettings(suite=golden["suite"]))
        if self._env:
            self._env.close()
            del self._env
        self._env = suite.make_env(golden["task_id"], ["agentview"])
        suite.platform.preprocessor(_start(self._env, golden)["images"]["agentview"])

    def run_chunks(self, golden: Golden) -> tuple[int, int, int]:
        """Then its resident memory now and at its peak, and its proportional share."""
        for start in range(0, 3 * CHUNK, CHUNK):
            self._env.step_chunk(golden["actions"][start : start + CHUNK])
        memory = psutil.Process().memory_full_info()
        return memory.rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, memory.pss

    def cpu_seconds(self) -> float:
        return time.process_time()


def _actor_rows(goldens: list[Golden], repeats: int) -> list[Row]:
    """The goldens are of four suites, so most moves replace nearly all textures. A real run stays in one suite."""
    variables = LiberoSuite(LiberoSettings(suite="libero_10")).actor_environment() | {GPU_UUID_VARIABLE: ""}
    variables["PYTHONPATH"] = str(Path(__file__).absolute().parents[2])
    wall, cpu, memory = (np.zeros((repeats, len(goldens), *shape)) for shape in ((), (), (3,)))
    with private_ray(cpus=1, gpus=0):
        actor = RayWorker("env actor", Mover, Launch(600, variables))

        def call(method: str, *arguments: Any) -> Any:
            actor.send(getattr(Mover, method), *arguments)
            ray.wait([actor.pending])
            return actor.take()

        call("move", goldens[-1])
        for at in np.ndindex(wall.shape):
            used, began = call("cpu_seconds"), time.perf_counter()
            call("move", goldens[at[1]])
            wall[at], cpu[at] = time.perf_counter() - began, call("cpu_seconds") - used
            memory[at] = np.array(call("run_chunks", goldens[at[1]])) / GIB
    resident, peak, share = memory.T
    sizes = f"the most after any task; {peak.max():.2f} GiB at the peak; PSS {share.max():.2f} GiB"
    times = f"the slowest of {len(goldens)}, with the reset and the first frame; {cpu.max(1).mean():.2f} s of CPU, and "
    return [
        Row("Memory of a LIBERO actor (RSS)", resident.max(0).tolist(), "GiB", at_most=0.9, detail=sizes),
        Row(
            "Moving an actor to a task that the machine has loaded before",
            wall.max(1).tolist(),
            "s",
            at_most=1,
            detail=f"{times}{cpu.min(1).mean():.2f} s for the quickest",
        ),
    ]
