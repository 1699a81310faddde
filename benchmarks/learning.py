"""Simulator steps and seconds until a tabletop policy reaches 90%: python -m benchmarks.learning POLICY METHOD ...

A METHOD is `plain` or `ours` for GRPO, or `ppo`, and any settings, as in "plain train.lr=1e-4".
Each is run with every seed.

Training is the product's own, from the sampler to FSDP, but in this process and on one thread, without Ray. So a run
repeats exactly on one kind of CPU, and costs no start-up. Success is greedy, on the 200 scored scenes, and is
measured whenever the simulator steps have grown by 5%. Validation counts towards neither the steps nor the seconds.
"""

import argparse
import contextlib
import io
import json
import math
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

from vla_rl.algorithms.algorithm import Algorithm
from vla_rl.config.recipe import load_config
from vla_rl.driver.ranks import Ranks
from vla_rl.driver.saver import Saver
from vla_rl.driver.supervisor import run_job
from vla_rl.driver.train import TrainJob
from vla_rl.driver.updater import Updater
from vla_rl.episode import EpisodeSpec
from vla_rl.learner import rank
from vla_rl.learner.rollout import loop

INITIAL_POLICIES = {
    "shipped": ["tabletop"],
    "weak": ["tabletop", "env.camera_offset=0.0195"],
    "stack": ["tabletop_stack"],
}
GOAL = 0.9
_BLOCK = 40  # validation episodes


def failures(ranks: Ranks, specs: list[EpisodeSpec], most: float = math.inf) -> set[int]:
    """The ids of the episodes that fail. Stops once there are more than `most`."""
    outcomes, failed = [], set()
    for start in range(0, len(specs), _BLOCK):
        ranks.roll_out(specs[start : start + _BLOCK], outcomes.append)
        failed = {outcome.spec.id for outcome in outcomes if not outcome.success}
        if len(failed) > most:
            break
    return failed


def run(start: str, method: str, seed: int, most: int, final_at: int) -> dict:
    """Trains until the goal or `most` simulator steps, and at least for `final_at`, where it is scored in full."""
    (recipe, *changes), (kind, *settings) = INITIAL_POLICIES[start], method.split()
    result = {"steps": math.inf, "seconds": math.inf, "final": None}

    class Measured(TrainJob):
        def run(self) -> None:
            tasks = self.suite.select_tasks(None)
            scenes = [(task, trial) for trial in range(self.config.eval.trials) for task in tasks]
            specs = [EpisodeSpec(i, "validation", *scene) for i, scene in enumerate(scenes)]
            algorithm, updater = Algorithm(self.config, self.suite, {}, has_steps_left=True), Updater(self, Saver(self))
            done, steps, seconds, validated_at, allowed = 0, 0, 0.0, 0, round((1 - GOAL) * len(specs))
            while steps < (most if result["steps"] == math.inf else final_at):
                began, before, batch = time.process_time(), steps, algorithm.next_batch()
                self.roll_out(batch)
                self.update(batch, updater, done)
                algorithm.record(batch)
                done, steps, seconds = done + 1, steps + batch.steps, seconds + time.process_time() - began
                if result["steps"] == math.inf and steps >= 1.05 * validated_at:
                    validated_at, failed = steps, failures(self.ranks, specs, allowed)
                    specs.sort(key=lambda spec: spec.id not in failed)  # so that the next validation stops sooner
                    if len(failed) <= allowed:
                        result.update(steps=steps, seconds=round(seconds, 1))
                if before < final_at <= steps:
                    result["final"] = 1 - len(failures(self.ranks, specs)) / len(specs)

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(loop, "_REPORT_SECONDS", math.inf),  # or the clock would decide what shares a batch
        mock.patch.object(rank, "_MAX_THREADS", 1),
    ):
        own = [f"seed={seed}", "in_process=true", "device=cpu", "rollout.envs_per_actor=64", f"output_dir={folder}"]
        run_job(
            load_config(recipe + {"plain": "_plain", "ours": "", "ppo": "+ppo"}[kind], [*changes, *own, *settings]),
            Measured,
        )
    return result


def summary(runs: list[dict]) -> str:
    steps, finals = [run["steps"] / 1000 for run in runs], [run["final"] for run in runs if run["final"] is not None]
    return (
        f"{median(steps):.1f} thousand steps ({min(steps):.1f} to {max(steps):.1f}), "
        f"{median(run['seconds'] for run in runs):.0f} s"
    ) + (f", finally {median(finals):.1%} ({min(finals):.1%} to {max(finals):.1%})" if finals else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "start", choices=INITIAL_POLICIES, metavar="POLICY", help=f"the initial one: {', '.join(INITIAL_POLICIES)}"
    )
    parser.add_argument("methods", nargs="*", default=["plain", "ours"], metavar="METHOD")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--most", type=int, default=200_000, help="simulator steps after which a run stops")
    parser.add_argument("--final-at", type=int, default=0, help="simulator steps at which every run is scored")
    parser.add_argument("--log", type=Path, default=os.devnull, help="a file that gets a line of JSON for each run")
    arguments = parser.parse_args()
    with Path(arguments.log).open("a") as log:
        for method in arguments.methods:
            runs = []
            for seed in arguments.seeds:
                runs.append(run(arguments.start, method, seed, arguments.most, arguments.final_at))
                about = {"start": arguments.start, "method": method, "seed": seed}
                print(json.dumps(about | runs[-1]), file=log, flush=True)
            print(f"{arguments.start}, {method}: {summary(runs)}", flush=True)


if __name__ == "__main__":
    main()
