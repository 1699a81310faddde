"""LIBERO evaluation through Ray, against the peers' procedures: python -m benchmarks.speed.libero_rollout [--full]

Every side runs recorded episodes of mixed lengths, one simulator each, on the same cores. A tiny model reads one
camera in chunks of 8, and the recorded actions replace its own. Every side must reach the same state and the same
frame after every chunk.

Inside a timing: resets, settling, physics, rendering, image preparation, the model, messages, and the wait for the
longest episode. SimpleVLA-RL's procedure also forks and builds its simulators, as it does for every episode.
Outside: imports, numba's compilation, loading the model, starting Ray, and the first build of a kept simulator.

RLinf's procedure skips frames as its `skip_intermediate_renders` does: both cameras are off until a chunk's last
action, and on while a scene settles. In its favour, it settles for 10 actions instead of 15, sends one message per
chunk instead of one per action, and stops at a success. In each repeat it takes turns with ours and the bare loops.

With LeRobot on the path (`pip install --no-deps --target FOLDER lerobot`), its own env is measured in RLinf's loop too.
"""

import argparse
import itertools
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from benchmarks.shaped import write_checkpoint
from benchmarks.speed import libero_baselines as baselines
from benchmarks.speed import libero_golden
from benchmarks.speed.libero_baselines import Frames
from benchmarks.speed.libero_golden import CHUNK, RENDERED, UNRENDERED, goldens
from benchmarks.speed.rows import Row, table
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.checkpoints.placing import place
from vla_rl.config.recipe import config_from
from vla_rl.driver.evaluate import EvalJob
from vla_rl.driver.job import Job
from vla_rl.driver.supervisor import run_job
from vla_rl.envs.libero import gl
from vla_rl.envs.libero.benchmark import SETTLE_STEPS
from vla_rl.episode import EpisodeSpec

TASKS = (0, 2, 3, 4)  # of 73, 80, 121 and 142 actions
# What the projection assumes: a 7B pass of 5 TFLOP at 45% of an A800, rendering on the GPU, and the node's cores.
GPUS, CORES, PASS_SECONDS, FRAME_SECONDS = 8, 96, 0.035, 0.002
RLINF, SIMPLEVLA, LEROBOT = "RLinf", "SimpleVLA-RL", "LeRobot's env"
RLINF_FEWEST, RLINF_ALL = "RLinf if it also skipped frames while a scene settles", "RLinf without frame skipping"


class Checksums:
    """Checks that every side has the same states and frames as the first."""

    def __init__(self, file: Path) -> None:
        self.file, self._expected = file, {}

    def check(self, side: str, rendered: bool) -> None:
        found = set(self.file.read_text().splitlines())
        self.file.unlink()
        expected = self._expected.setdefault(rendered, found)
        assert found == expected, f"{side} differs in these (task, step, state, frame): {sorted(found ^ expected)[:6]}"


def through_ray(job: Job, tasks: Sequence[int], rendered: bool) -> tuple[float, ...]:
    """Seconds: in all, in a simulator on average, and in the model."""
    specs = [EpisodeSpec(i, "validation", task, RENDERED if rendered else UNRENDERED) for i, task in enumerate(tasks)]
    outcomes, busy = [], []
    seconds = baselines.timed(lambda: busy.extend(job.ranks.roll_out(specs, outcomes.append)))
    for outcome in outcomes:
        assert (outcome.steps if outcome.success else None) == goldens()[outcome.spec.task]["success_step"]
    return seconds, *busy


def projection(tasks: Sequence[int], ours: float, theirs: float) -> tuple[float, float]:
    """Episodes per second for us and for RLinf, from the core-seconds of an episode without rendering.

    Our simulators work while the model does. In lock step they take turns, and the model runs until the longest ends.
    """
    steps = [len(goldens()[task]["actions"]) for task in tasks]
    chunks = [math.ceil(count / CHUNK) for count in steps]
    our_gpu = fmean(chunks) * (PASS_SECONDS + FRAME_SECONDS)
    their_gpu = max(chunks) * PASS_SECONDS + 2 * (fmean(chunks) + SETTLE_STEPS) * FRAME_SECONDS
    return 1 / max(ours / CORES, our_gpu / GPUS), 1 / (theirs / CORES + their_gpu / GPUS)


def measure(repeats: int, tasks: Sequence[int] = TASKS, full: bool = False) -> list[Row]:
    """Unless `full`, the slowest sides run once, and RLinf without frame skipping does not run."""
    os.environ.update(gl.environment(gl.backend()))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    with tempfile.TemporaryDirectory() as name:
        folder, checksums = Path(name), Checksums(Path(name) / "checksums")
        (folder / "model").mkdir()
        write_checkpoint(folder / "model", "tiny")
        plugin, checksum_file = libero_golden.__file__, checksums.file
        config = config_from(
            {
                "env.suite": f"{plugin}:GoldenSuite",
                "env.checksum_file": str(checksum_file),
                "output_dir": str(folder / "run"),
            }
            | {"model.kind": f"{plugin}:GoldenCheckpoint", "model.path": str(folder / "model")}
            | {"model.platform": "libero", "model.unnorm_key": "libero_spatial"}
            | {"device": "cpu", "ranks": 1, "rollout.envs_per_rank": len(tasks), "faults.env_growth_gib": 8}
        )
        policy = open_checkpoint(config.model).load()
        place(policy, "cpu", "float32")
        baselines.warm_up(policy)

        seconds: dict[tuple[str, bool], list[float]] = defaultdict(list)
        parts: dict[bool, list[tuple[float, ...]]] = {True: [], False: []}

        def note(side: str, rendered: bool, taken: float) -> None:
            seconds[side, rendered].append(taken)
            checksums.check(side, rendered)

        slow_repeats = range(repeats if full else 1)
        for rendered, _ in itertools.product((True, False), slow_repeats):
            note(SIMPLEVLA, rendered, baselines.new_processes(policy, tasks, rendered, checksum_file))
        if baselines.lerobot_file():
            with baselines.kept_processes(policy, tasks, True, checksum_file, baselines.LeRobot) as lerobot:
                for _ in slow_repeats:
                    note(LEROBOT, True, lerobot(Frames.ALL))
        with baselines.kept_processes(policy, tasks, False, checksum_file) as stock:
            for _ in range(repeats):
                note(RLINF, False, stock(Frames.CHUNK_ENDS))

        def take_turns(job: Job) -> None:
            def ours(rendered: bool) -> tuple[float, ...]:
                taken = through_ray(job, tasks, rendered)
                checksums.check("Ray", rendered)
                return taken

            ours(rendered=False)  # builds the simulators
            parts[False] = [ours(rendered=False) for _ in range(repeats)]
            ours(rendered=True)
            for _ in range(repeats):
                note(RLINF, True, stock(Frames.CHUNK_ENDS))
                parts[True].append(ours(rendered=True))
                note("bare loops", True, bare_loops())

        # Nothing may fork once Ray has started, so these wait for their turns.
        with baselines.kept_processes(policy, tasks, True, checksum_file) as stock:
            for _ in slow_repeats:
                note(RLINF_FEWEST, True, stock(Frames.FEWEST))
                if full:
                    note(RLINF_ALL, True, stock(Frames.ALL))
            with baselines.bare_loops(policy, tasks, checksum_file) as bare_loops:
                checksum_file.unlink()  # of their warm-up
                run_job(config, type("TakingTurns", (EvalJob,), {"run": take_turns}))
    return rows(tasks, seconds, parts)


def rows(tasks: Sequence[int], seconds: dict[tuple[str, bool], list[float]], parts: dict) -> list[Row]:
    ours = {rendered: np.array([repeat[0] for repeat in repeats]) for rendered, repeats in parts.items()}

    def against(side: str, rendered: bool) -> Row:
        theirs = np.resize(seconds[side, rendered], len(ours[rendered]))  # one slow run serves every repeat of ours
        rates = " against ".join(f"{len(tasks) / median(times):.3g}" for times in (ours[rendered], theirs))
        return Row(
            f"LIBERO evaluation through Ray{'' if rendered else ' with rendering left out'}, against {side}",
            (theirs / ours[rendered]).tolist(),
            at_least={True: 5.5, False: 2.5}[rendered] if side == RLINF else None,
            detail=f"{rates} episodes per second" + ", which ran once" * (len(seconds[side, rendered]) == 1),
        )

    bare, (whole, simulator, model) = seconds["bare loops", True], np.median(parts[True], axis=0)
    efficiency = Row(
        "A LIBERO rollout through Ray, its tail included, against bare loops",
        (100 * np.array(bare) / ours[True]).tolist(),
        unit="%",
        at_least=92,
        detail=f"{whole:.1f} s against {median(bare):.1f} s. "
        f"A simulator was busy for {simulator:.1f} s, and the model for {model:.1f} s",
    )
    to_core_seconds = min(baselines.cores(), len(tasks)) / len(tasks)
    projected = [
        projection(tasks, fast * to_core_seconds, slow * to_core_seconds)
        for fast, slow in zip(ours[False], seconds[RLINF, False], strict=True)
    ]
    on_gpus = Row(
        f"A projection, not a measurement: LIBERO evaluation on {GPUS} GPUs, against RLinf",
        [fast / slow for fast, slow in projected],
        detail="{:.1f} against {:.1f} episodes per second".format(*np.median(projected, axis=0))
        + f", assuming {CORES} cores, {PASS_SECONDS * 1e3:g} ms per 7B pass and {FRAME_SECONDS * 1e3:g} ms per frame",
    )
    order = itertools.product((True, False), (RLINF, RLINF_FEWEST, RLINF_ALL, SIMPLEVLA, LEROBOT))
    return [*(against(side, rendered) for rendered, side in order if (side, rendered) in seconds), efficiency, on_gpus]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--full",
        action="store_true",
        help="all six episodes and every side in every repeat, RLinf without frame skipping too",
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(table(measure(arguments.repeats, range(len(goldens())) if arguments.full else TASKS, arguments.full)))
