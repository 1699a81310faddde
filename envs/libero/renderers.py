"""Many processes render the same frames at once, as the env actors of one GPU do.

Some drivers work with one process, and hang, crash or corrupt frames with several.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl.machine.gpus import read_gpus
from vla_rl.suite import GPU_UUID_VARIABLE
from vla_rl.utils.checks import Check, Finding
from vla_rl.utils.limits import MIB

from ..graphics import gpu_unused
from . import gl, probes
from .assets import find_assets
from .suite import LiberoSettings, LiberoSuite

_STEPS_ON_A_GPU, _STEPS_IN_SOFTWARE = 50, 3  # the scene moves and is rendered this many times
_FIX = (
    "Lower rollout.envs_per_rank until `vla-rl doctor RECIPE` passes, or try another driver version. "
    "env.software_rendering=true renders on the CPU and avoids the GPU's driver."
)


class Report(NamedTuple):
    finding: Finding
    renderer: str | None = None  # OpenGL's name for it
    gpu_bytes: int | None = None  # per process, if nvidia-smi reports the GPU's memory


def render_together(
    processes: int, device: str, settings: LiberoSettings | None = None, thorough: bool = True, deadline: float = 240
) -> Report:
    """Renders on the first visible GPU, unless `device` is "cpu". Each process gets `deadline` seconds in total.

    A thorough check renders the first task of `settings` (by default of libero_goal), and fails if any pixel differs.
    A quick one renders a ball, which needs no assets, and only warns of a difference.
    """
    suite = LiberoSuite(settings or LiberoSettings(suite="libero_goal"))
    gpus = [] if device == "cpu" or suite.renders_in_software else read_gpus(1)
    environment = suite.actor_environment() | {GPU_UUID_VARIABLE: gpus[0].uuid if gpus else ""}
    scene = suite.settings.model_dump(mode="json") if thorough else None
    steps = _STEPS_ON_A_GPU if gpus else _STEPS_IN_SOFTWARE
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(processes) as threads:
        folder, runs = Path(name), []
        for index in range(processes):
            check = Check(
                "renderer", f"{__name__}:render", _FIX, (name, index, scene, steps), environment, deadline, False
            )
            runs.append(threads.submit(check.run))
        try:
            _wait_for_all(runs, folder, "loaded")
            (folder / "start").touch()
            _wait_for_all(runs, folder, "rendered")
            taken = [now.used - before.used for before in gpus for now in read_gpus(1)]
        finally:
            (folder / "start").touch()
            (folder / "stop").touch()
        findings = [run.result() for run in runs]
        if problems := [finding for finding in findings if finding.status != "ok"]:
            first = problems[0]
            if first.status == "absent":
                return Report(first)
            return Report(first._replace(detail=f"{len(problems)} of {processes} renderers failed. {first.detail}"))
        frames = [np.load(folder / f"{index}.npy", mmap_mode="r") for index in range(processes)]
        renderer, gpu_bytes = findings[0].detail, taken[0] // processes if taken and taken[0] > 0 else None
        finding = compare_frames(frames, renderer, thorough)
    if finding.status == "ok":
        memory = f" Each took {gpu_bytes / MIB:.0f} MiB of the GPU's memory." if gpu_bytes else ""
        finding = (gpu_unused(renderer) if gpus else None) or finding._replace(detail=finding.detail + memory)
    return Report(finding, renderer, gpu_bytes)


def compare_frames(frames: Sequence[np.ndarray], renderer: str, strict: bool) -> Finding:
    """`frames` has an array for each process, [steps, cameras, height, width, 3]."""
    first = frames[0]
    gaps = [int(np.abs(other.astype(np.int16) - first).max()) for other in frames[1:]]
    if any(gaps):
        return Finding(
            "failed" if strict else "warning",
            f"{np.count_nonzero(gaps)} of {len(frames)} renderers on {renderer} gave different frames from the first. "
            f"The largest difference in a pixel is {max(gaps)} of 255.",
            _FIX,
        )
    if np.array_equal(first[0], first[-1]):
        return Finding("failed", f"The scene moved, but the frames of {renderer} did not change.", _FIX)
    count = first.shape[0] * first.shape[1]
    return Finding("ok", f"{len(frames)} processes at once rendered the same {count} frames on {renderer}.")


def check_renderers(settings: dict[str, Any], processes: int, device: str, thorough: bool, deadline: float) -> Finding:
    return render_together(processes, device, LiberoSettings(**settings), thorough, deadline).finding


def render(folder: str, index: int, settings: dict[str, Any] | None, steps: int) -> Finding:
    """One of the processes. It renders its first frame when all have loaded, and keeps its memory until all finish."""
    gl.check_library()
    gl.create_context().free()  # first, since importing mujoco would hide a failure behind another
    frames = _moving_arm(LiberoSettings(**settings)) if settings else probes.moving_ball()
    Path(folder, f"{index}.loaded").touch()
    _wait_until(Path(folder, "start").exists)
    np.save(Path(folder, f"{index}.npy"), [next(frames) for _ in range(steps)])
    Path(folder, f"{index}.rendered").touch()
    _wait_until(Path(folder, "stop").exists)
    return Finding("ok", gl.renderer_name())


def _moving_arm(settings: LiberoSettings) -> Iterator[list[np.ndarray]]:
    """Loads the task now. The iterator renders both cameras after each action."""
    assets = find_assets(settings.assets, download=False)
    suite = LiberoSuite(settings.model_copy(update={"assets": assets}))
    env = suite.make_env(0, suite.platform.cameras)

    def frames() -> Iterator[list[np.ndarray]]:
        observation, _ = suite.scene("validation", 0, 0).reset(env)
        while True:
            yield list(observation["images"].values())
            observation, *_ = env.step(np.array([0, 0.2, 0.1, 0, 0, 0.1, -1]))

    return frames()


def _wait_for_all(runs: Sequence[Future[Finding]], folder: Path, stage: str) -> None:
    """Until each process has reached the stage or has ended, which it does at its deadline at the latest."""
    _wait_until(lambda: all(run.done() or (folder / f"{index}.{stage}").exists() for index, run in enumerate(runs)))


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.01)
