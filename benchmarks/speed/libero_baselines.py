"""The peers' rollouts on stock hf-libero, and our own simulators in bare loops. Every process is a fork of this one."""

import contextlib
import enum
import importlib.util
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.speed.libero_golden import STILL, GoldenEnv, checksummed, goldens, observation
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero.assets import find_assets
from vla_rl.envs.libero.upstream import import_libero
from vla_rl.machine.hardware import Hardware
from vla_rl.platforms import LIBERO

_IDLE = np.array([0, 0, 0, 0, 0, 0, -1.0])


class Frames(enum.Enum):
    """After which actions a stock env renders its two cameras."""

    ALL = enum.auto()
    CHUNK_ENDS = enum.auto()  # and after every settling action, as with RLinf's `skip_intermediate_renders`
    FEWEST = enum.auto()  # chunk ends and the last settling action, which RLinf does not offer


class Stock:
    """It compiles its model again at every reset."""

    def __init__(self, task: int, rendered: bool) -> None:
        self.golden = golden = goldens()[task]
        if not rendered:
            _leave_rendering_out()
        self._build(golden["suite"], golden["task_name"])
        self._initial_state = benchmark.initial_states(golden["suite"], golden["task_name"])[golden["init_state_index"]]

    def _build(self, suite: str, name: str) -> None:
        stock, file = import_libero(find_assets()).OffScreenRenderEnv, str(benchmark.bddl_file(suite, name))
        self.env = stock(bddl_file_name=file, camera_heights=256, camera_widths=256)
        self._samplers = len(self.env.env.object_property_initializers)

    def reset(self, frames: Frames = Frames.ALL) -> tuple[np.ndarray, np.ndarray]:
        self._forget_resets()
        self.env.seed(self.golden["env_seed"])
        self.env.reset()
        self.env.set_init_state(self._initial_state)
        for _ in range(benchmark.SETTLE_STEPS - 1):
            self.step(_IDLE, render=frames is not Frames.FEWEST)
        return self.step(_IDLE)[:2]

    def step(self, action: np.ndarray, render: bool = True) -> tuple[np.ndarray, np.ndarray | None, bool]:
        for camera in benchmark.CAMERAS:
            # `set_enabled` would restart the sensor's clock, and move the frame to another substep.
            self.env.env._observables[f"{camera}_image"]._enabled = render
        seen, _, done, _ = self.env.step(action)
        return self.env.sim.data.qpos, seen.get("agentview_image"), done

    def _forget_resets(self) -> None:
        """Each reset adds samplers, which would move the fixtures from where a new env has them."""
        del self.env.env.object_property_initializers[self._samplers :]


class LeRobot(Stock):
    """LeRobot's own env around the stock one. It renders every frame, and resets itself after a success."""

    def _build(self, suite: str, name: str) -> None:
        from libero.libero.benchmark import get_benchmark_dict

        # Only this file is run: the package would import all that it depends on, for one type's name.
        sys.modules["lerobot.processor"] = SimpleNamespace(RobotObservation=dict)
        spec = importlib.util.spec_from_file_location("lerobot_libero", lerobot_file())
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        # In place of a config file of LIBERO's, and of unpickling the initial states.
        module.get_libero_path = lambda _: benchmark.bddl_file(suite, name).parents[1]
        module.get_task_init_states = lambda *_: benchmark.initial_states(suite, name)
        self._wrapper = module.LiberoEnv(get_benchmark_dict()[suite](), self.golden["task_id"], suite)
        self.env, step = self._wrapper._env, self._wrapper._env.step
        self._samplers = len(self.env.env.object_property_initializers) // 2

        def step_and_note(action):
            result = step(action)
            self._states.append(self.env.sim.data.qpos.copy())
            return result

        self.env.step = step_and_note

    def reset(self, frames: Frames = Frames.ALL) -> tuple[np.ndarray, np.ndarray]:
        self._forget_resets()
        self._wrapper.init_state_id, self._states = self.golden["init_state_index"], []
        seen, _ = self._wrapper.reset(seed=self.golden["env_seed"])
        return self._states[-1], seen["pixels"]["image"]

    def step(self, action: np.ndarray, render: bool = True) -> tuple[np.ndarray, np.ndarray, bool]:
        self._states = []
        seen, _, done, _, _ = self._wrapper.step(action)
        return self._states[0], seen["pixels"]["image"], done


def lerobot_file() -> Path | None:
    found = importlib.util.find_spec("lerobot")
    return found and Path(found.origin).parent / "envs" / "libero.py"


def _leave_rendering_out() -> None:
    """No GL context and no upload either. A renderer's one effect on the physics is a forward pass as it is made."""

    def no_renderer(sim, **_):
        sim.forward()
        sim._render_context_offscreen = mock.MagicMock()
        sim.render = lambda **_: STILL[::-1, ::-1]

    sys.modules["robosuite.environments.base"].MjRenderContextOffscreen = no_renderer


def _serve(pipe: Connection, kind: type[Stock], task: int, rendered: bool, checksum_file: Path) -> None:
    """Answers `Frames` with a new episode, and a chunk by running it. Images are prepared here, and so in parallel."""
    simulator = kind(task, rendered)
    length = len(simulator.golden["actions"])
    pipe.send("built")
    while True:
        request, done = pipe.recv(), False
        if isinstance(request, Frames):
            frames, steps = request, 0
            qpos, frame = simulator.reset(frames)
        else:
            chunk = LIBERO.to_env(request)[: length - steps]
            for count, action in enumerate(chunk, 1):
                qpos, frame, success = simulator.step(action, render=frames is Frames.ALL or count == len(chunk))
            steps += len(chunk)
            done = success or steps == length
        pipe.send((observation(checksummed(checksum_file, task, steps, qpos, frame[::-1, ::-1])), done))


@contextlib.contextmanager
def _forks(work: Callable[..., None], arguments: Sequence[tuple]) -> Iterator[list[Connection]]:
    """Each has said that it is ready. They are killed at the end, so no time goes into closing anything."""
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    try:
        for own in arguments:
            near, far = context.Pipe()
            processes.append(context.Process(target=work, args=(far, *own)))
            processes[-1].start()
            far.close()
            pipes.append(near)
        for pipe in pipes:
            pipe.recv()
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _lock_step(policy, pipes: Sequence[Connection], frames: Frames) -> None:
    """One episode each. A finished simulator waits, and its last observation still goes through the model."""
    for pipe in pipes:
        pipe.send(frames)
    replies = [pipe.recv() for pipe in pipes]
    while running := [i for i, (_, done) in enumerate(replies) if not done]:
        decisions = policy.decide([seen for seen, _ in replies])
        for i in running:
            pipes[i].send(decisions[i].actions)
        for i in running:
            replies[i] = pipes[i].recv()


def new_processes(policy, tasks: Sequence[int], rendered: bool, checksum_file: Path) -> float:
    """As SimpleVLA-RL. Seconds for one episode of each task."""

    def run() -> None:
        with _forks(_serve, [(Stock, task, rendered, checksum_file) for task in tasks]) as pipes:
            _lock_step(policy, pipes, Frames.ALL)

    return timed(run)


@contextlib.contextmanager
def kept_processes(
    policy, tasks: Sequence[int], rendered: bool, checksum_file: Path, kind: type[Stock] = Stock
) -> Iterator[Callable[[Frames], float]]:
    """As RLinf. Builds the simulators, and gives a function that times one episode of each."""
    with _forks(_serve, [(kind, task, rendered, checksum_file) for task in tasks]) as pipes:
        yield lambda frames: timed(lambda: _lock_step(policy, pipes, frames))


@contextlib.contextmanager
def bare_loops(policy, tasks: Sequence[int], checksum_file: Path) -> Iterator[Callable[[], float]]:
    """Each core runs every episode with a model of its own, so nothing waits, and there is no tail."""

    def loop(pipe: Connection) -> None:
        envs = [GoldenEnv(task, checksum_file) for task in tasks]

        def run(chunks: int = sys.maxsize) -> None:
            for env in envs:
                seen, _ = env.reset(options={"rendered": True})
                for _ in range(chunks):
                    [decision] = policy.decide([observation(seen)])
                    seen, _, terminated, truncated, _ = env.step_chunk(LIBERO.to_env(decision.actions))
                    if terminated or truncated:
                        break

        run(chunks=1)
        pipe.send("warm")
        while pipe.recv():
            pipe.send(timed(run))

    def seconds() -> float:
        for pipe in pipes:
            pipe.send("run")
        return 1 / sum(1 / pipe.recv() for pipe in pipes)

    with _forks(loop, [()] * cores()) as pipes:
        yield seconds


def warm_up(policy) -> None:
    """Imports LIBERO and has numba compile its controller here, so that no fork pays for either."""
    import_libero(find_assets())
    with mock.patch.object(sys.modules["robosuite.environments.base"], "MjRenderContextOffscreen"):
        _, frame = Stock(0, rendered=False).reset()
    policy.decide([observation({"images": {"agentview": frame}, "proprio": np.zeros(8)})])


def cores() -> int:
    return Hardware.of_this_machine().cores


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
