"""Simulator steps and seconds until a tabletop policy reaches 90%: python -m benchmarks.learning START METHOD ...

A METHOD is `plain` or `ours`, and any settings, as in "plain train.lr=1e-4". Each is run with every seed.

Training is the product's own, from the sampler to FSDP, but in this process and on one thread, without Ray. So a run
repeats exactly on one kind of CPU, and costs no start-up. Success is greedy, on the 200 validation scenes, and is
looked at whenever the steps have grown by a twentieth. Validation counts towards neither the steps nor the seconds.
"""

import argparse
import contextlib
import io
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist

from vla_rl.algorithms.groups import sample_groups
from vla_rl.config.recipe import changed, dotted, load_config
from vla_rl.driver.train import Progress, learn
from vla_rl.env_actor.actor import EnvActor
from vla_rl.episode import Busy, EpisodeSpec, Reaction
from vla_rl.learner.rollout.loop import RolloutLoop
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.preflight.choosing import open_policy_for
from vla_rl.suite import open_suite

STARTS = {"shipped": ["tabletop"], "weak": ["tabletop", "env.camera_offset=0.0195"], "stack": ["tabletop_stack"]}
GOAL = 0.9
_BLOCK = 40  # validation episodes


class LocalPool:
    """An `EnvPool` of one actor, which is this process."""

    busy_seconds = 0.0

    def __init__(self, config, platform) -> None:
        self.slots, self._host = [range(config.rollout.envs_per_rank)], EnvActor(dotted(config), platform)
        self.waiting = {}

    def idle_actors(self) -> list[int]:
        return [] if self.waiting else [0]

    def send(self, actor: int, orders: dict) -> None:
        self.waiting = orders

    def receive(self, timeout: float) -> tuple[dict, dict]:
        orders, self.waiting = self.waiting, {}
        return self._host.serve(orders)[0], {}


class LocalRank:
    """As much of `Ranks` as a training step calls."""

    def __init__(self, config, checkpoint) -> None:
        policy = checkpoint.load()
        self._sharded = ShardedPolicy(policy, torch.device("cpu"), "float32")
        self._update = Update(self._sharded, config, checkpoint)
        self._stream = RolloutLoop(policy, LocalPool(config, checkpoint.platform), config)
        self._stream._patience = math.inf  # or the clock would decide which observations share a batch

    def play(self, specs: Sequence[EpisodeSpec], react: Callable) -> Busy:
        self._sharded.gather()
        self._stream.begin()
        unfinished = len(specs)
        while unfinished:
            outcomes, _ = self._stream.advance(specs)
            specs = [spec for outcome in outcomes for spec in (react(outcome) or Reaction()).start]
            unfinished += len(specs) - len(outcomes)
        return self._stream.take_busy_time()

    def update(self, minibatches: list[dict[int, float]], steps_done: int) -> dict:
        kept = self._stream.trajectories
        return self._update([[(kept[i], gain) for i, gain in batch.items()] for batch in minibatches], steps_done)


def failures(rank: LocalRank, specs: list[EpisodeSpec], most: float = math.inf) -> set[int]:
    """The ids of the episodes that fail. Stops playing once there are more than `most`."""
    outcomes, failed = [], set()
    for start in range(0, len(specs), _BLOCK):
        rank.play(specs[start : start + _BLOCK], outcomes.append)
        failed = {outcome.spec.id for outcome in outcomes if not outcome.success}
        if len(failed) > most:
            break
    return failed


def run(start: str, method: str, seed: int, most: int, final_at: int) -> dict:
    """Goes on until the goal or `most` steps, and in any case for `final_at` steps, where it is scored in full."""
    (recipe, *changes), (kind, *settings) = STARTS[start], method.split()
    config = load_config(recipe + {"plain": "_plain", "ours": ""}[kind], [*changes, *settings, f"seed={seed}"])
    suite = open_suite(config.env)
    checkpoint, tasks = open_policy_for(config, suite), suite.select_tasks(None)
    filled = {"env.max_steps": suite.max_steps, "precision": "float32", "model.num_images": 1}
    config = changed(config, filled)
    job = SimpleNamespace(config=config, ranks=LocalRank(config, checkpoint))
    scenes = [(task, trial) for trial in range(config.eval.trials) for task in tasks]
    specs = [EpisodeSpec(i, "validation", *scene) for i, scene in enumerate(scenes)]
    sampler = sample_groups(tasks, config.env.train_scenes, config.algorithm.group_size, seed)

    result = {"steps": math.inf, "seconds": math.inf, "final": None}
    progress, seconds, looked_at, allowed = Progress(), 0.0, 0, round((1 - GOAL) * len(specs))
    while progress.env_steps < (most if result["steps"] == math.inf else final_at):
        began, before = time.process_time(), progress.env_steps
        with contextlib.redirect_stderr(io.StringIO()):
            progress = progress.after(*learn(job, sampler, progress, job.ranks.update))
        seconds, steps = seconds + time.process_time() - began, progress.env_steps
        if result["steps"] == math.inf and steps >= 1.05 * looked_at:
            looked_at, failed = steps, failures(job.ranks, specs, allowed)
            specs = sorted(specs, key=lambda spec: spec.id not in failed)  # so that the next look can stop sooner
            if len(failed) <= allowed:
                result |= {"steps": steps, "seconds": round(seconds, 1)}
        if before < final_at <= steps:
            result["final"] = 1 - len(failures(job.ranks, specs)) / len(specs)
    return result


def summary(runs: list[dict]) -> str:
    steps, finals = [run["steps"] / 1000 for run in runs], [run["final"] for run in runs if run["final"] is not None]
    return (
        f"{median(steps):.1f} thousand steps ({min(steps):.1f} to {max(steps):.1f}), "
        f"{median(run['seconds'] for run in runs):.0f} s"
    ) + (f", finally {median(finals):.1%} ({min(finals):.1%} to {max(finals):.1%})" if finals else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", choices=STARTS)
    parser.add_argument("methods", nargs="*", default=["plain", "ours"], metavar="METHOD")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--most", type=int, default=200_000, help="steps after which a run is given up")
    parser.add_argument("--final-at", type=int, default=0, help="steps at which every run is scored")
    parser.add_argument("--log", type=Path, default=os.devnull, help="a file that gets a line of JSON for each run")
    arguments = parser.parse_args()
    os.environ.update(MUJOCO_GL="disable", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, Path(arguments.log).open("a") as log:
        dist.init_process_group("gloo", store=dist.FileStore(f"{scratch}/store"), rank=0, world_size=1)
        for method in arguments.methods:
            runs = []
            for seed in arguments.seeds:
                runs.append(run(arguments.start, method, seed, arguments.most, arguments.final_at))
                about = {"start": arguments.start, "method": method, "seed": seed}
                print(json.dumps(about | runs[-1]), file=log, flush=True)
            print(f"{arguments.start}, {method}: {summary(runs)}", flush=True)


if __name__ == "__main__":
    main()
