"""LIBERO evaluation through Ray, against the peers' procedures: python -m benchmarks.speed.libero_rollout [--full]

Every side plays recorded episodes of mixed lengths, one simulator each, on the same cores. A tiny model reads one
camera in chunks of 8, and the recorded actions replace its own. Every side must reach the same state and the same
frame after every chunk.

Inside a timing: resets, settling, physics, drawing, image preparation, the model, messages, and the wait for the
longest episode. For A also forking and building its simulators, which it does for every episode.
Outside: imports, numba's compilation, loading the model, starting Ray, and the first build of a kept simulator.

With LeRobot on the path (`pip install --no-deps --target FOLDER lerobot`), its own env is measured in B's loop too.
"""

import argparse
import functools
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from benchmarks.shaped import write_checkpoint
from benchmarks.speed import libero_baselines as baselines
from benchmarks.speed import libero_golden
from benchmarks.speed.libero_golden import CHUNK, DRAWN, UNDRAWN, goldens
from benchmarks.speed.rows import Row, table
from vla_rl.checkpoint import open_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.envs.libero import gl
from vla_rl.envs.libero.benchmark import SETTLE_STEPS
from vla_rl.runtime.job import Job
from vla_rl.runtime.supervisor import run_job
from vla_rl.suite import EpisodeSpec

TASKS = (0, 2, 3, 4)  # of 73, 80, 121 and 142 actions
# What the projection assumes: a 7B pass of 5 TFLOP at 45% of an A800, a frame drawn on the GPU, and the node's cores.
GPUS, CORES, PASS_SECONDS, FRAME_SECONDS = 8, 96, 0.035, 0.002


class Checksums:
    """Holds every side to the states and frames of the first that played."""

    def __init__(self, file: Path) -> None:
        self.file, self._expected = file, {}

    def check(self, side: str, drawn: bool) -> None:
        found = set(self.file.read_text().splitlines())
        self.file.unlink()
        expected = self._expected.setdefault(drawn, found)
        assert found == expected, f"{side} differs in these (task, step, state, frame): {sorted(found ^ expected)[:6]}"


def through_ray(config, tasks: Sequence[int], repeats: int, checksums: Checksums) -> dict[bool, list[tuple]]:
    """With and without drawing, each repeat's seconds: in all, in a simulator on average, and in the model."""
    results: dict[bool, list[tuple]] = {}

    def play(job: Job, trial: int) -> tuple[float, ...]:
        specs, outcomes, busy = [EpisodeSpec(i, "validation", task, trial) for i, task in enumerate(tasks)], [], []
        seconds = baselines.timed(lambda: busy.extend(job.ranks.play(specs, outcomes.append)))
        for outcome in outcomes:
            assert (outcome.steps if outcome.success else None) == goldens()[outcome.spec.task]["success_step"]
        return seconds, *busy

    def work(job: Job) -> None:
        for trial in (DRAWN, UNDRAWN):
            play(job, trial)  # builds the simulators
            results[trial == DRAWN] = [play(job, trial) for _ in range(repeats)]
            checksums.check("Ray", trial == DRAWN)

    run_job(config, "eval", work)
    return results


def projection(tasks: Sequence[int], ours: float, theirs: float) -> tuple[float, float]:
    """Episodes a second for us and for B, from the core-seconds of an episode without drawing.

    Our simulators work while the model does. In lock step they take turns, and the model runs until the longest ends.
    """
    steps = [len(goldens()[task]["actions"]) for task in tasks]
    chunks = [math.ceil(count / CHUNK) for count in steps]
    our_gpu = fmean(chunks) * (PASS_SECONDS + FRAME_SECONDS)
    their_gpu = max(chunks) * PASS_SECONDS + 2 * (fmean(steps) + SETTLE_STEPS) * FRAME_SECONDS
    return 1 / max(ours / CORES, our_gpu / GPUS), 1 / (theirs / CORES + their_gpu / GPUS)


def measure(repeats: int, tasks: Sequence[int] = TASKS, slow_repeats: int = 1) -> list[Row]:
    """`slow_repeats` is for the stock env with drawing, which takes minutes."""
    os.environ.update(gl.environment(gl.backend()))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    with tempfile.TemporaryDirectory() as name:
        folder, checksums = Path(name), Checksums(Path(name) / "checksums")
        (folder / "model").mkdir()
        write_checkpoint(folder / "model", "tiny")
        plugin, notes = libero_golden.__file__, checksums.file
        config = config_from(
            {"env.suite": f"{plugin}:GoldenSuite", "env.notes": str(notes), "output_dir": str(folder / "run")}
            | {"model.kind": f"{plugin}:GoldenCheckpoint", "model.path": str(folder / "model")}
            | {"model.platform": "libero", "model.unnorm_key": "libero_spatial"}
            | {"device": "cpu", "ranks": 1, "rollout.envs_per_rank": len(tasks), "faults.env_growth_gib": 8}
        )
        policy = open_checkpoint(config.model).load()
        policy.place("cpu", "float32")
        baselines.warm_up(policy)

        seconds = {("bare loops", True): baselines.bare_loops(policy, tasks, notes, repeats)}
        checksums.check("bare loops", True)
        sides: dict[str, Callable[..., list[float]]] = {"B": baselines.kept_processes, "A": baselines.new_processes}
        plays = [(side, drawn) for drawn in (True, False) for side in sides]
        if baselines.lerobot_file():
            sides["LeRobot's env"] = functools.partial(baselines.kept_processes, kind=baselines.LeRobot)
            plays.append(("LeRobot's env", True))
        for side, drawn in plays:
            seconds[side, drawn] = sides[side](policy, tasks, drawn, notes, slow_repeats if drawn else repeats)
            checksums.check(side, drawn)
        parts = through_ray(config, tasks, repeats, checksums)  # last, since nothing may fork once Ray has started
    return rows(tasks, seconds, parts)


def rows(tasks: Sequence[int], seconds: dict[tuple[str, bool], list[float]], parts: dict) -> list[Row]:
    ours = {drawn: np.array([repeat[0] for repeat in repeats]) for drawn, repeats in parts.items()}

    def against(side: str, drawn: bool) -> Row:
        theirs = np.resize(seconds[side, drawn], len(ours[drawn]))  # one slow run serves every repeat of ours
        rates = " against ".join(f"{len(tasks) / median(times):.3g}" for times in (ours[drawn], theirs))
        return Row(
            f"LIBERO evaluation through Ray{'' if drawn else ' with drawing left out'}, against {side}",
            (theirs / ours[drawn]).tolist(),
            at_least={True: 15, False: 2.5}[drawn] if side == "B" else None,
            detail=f"{rates} episodes a second" + ", which ran once" * (len(seconds[side, drawn]) == 1),
        )

    bare, (whole, simulator, model) = seconds["bare loops", True], np.median(parts[True], axis=0)
    efficiency = Row(
        "A LIBERO rollout through Ray, its tail included, against bare loops",
        (100 * np.array(bare) / ours[True]).tolist(),
        unit="%",
        at_least=90,
        detail=f"{whole:.1f} s against {median(bare):.1f} s. "
        f"Busy: a simulator {simulator:.1f} s, the model {model:.1f} s",
    )
    to_core_seconds = min(baselines.cores(), len(tasks)) / len(tasks)
    projected = [
        projection(tasks, fast * to_core_seconds, slow * to_core_seconds)
        for fast, slow in zip(ours[False], seconds["B", False], strict=True)
    ]
    on_gpus = Row(
        f"A projection, not a measurement: LIBERO evaluation on {GPUS} GPUs, against B",
        [fast / slow for fast, slow in projected],
        detail="{:.1f} against {:.1f} episodes a second".format(*np.median(projected, axis=0))
        + f", assuming {CORES} cores, {PASS_SECONDS * 1e3:g} ms a 7B pass and {FRAME_SECONDS * 1e3:g} ms a frame",
    )
    return [*(against(*play) for play in seconds if play[0] != "bare loops"), efficiency, on_gpus]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="all six episodes, and every side in every repeat")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    size = (range(len(goldens())), arguments.repeats) if arguments.full else ()
    print(table(measure(arguments.repeats, *size)))
