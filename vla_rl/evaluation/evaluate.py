"""Plays every (task, trial) exactly once, greedily, on scenes that do not depend on the run's seed."""

import re
import time
from pathlib import Path

from vla_rl.evaluation.results import Weights, build_results, format_table
from vla_rl.rollout.trajectory import Outcome
from vla_rl.runtime.job import Job
from vla_rl.suite import EpisodeSpec, Split
from vla_rl.tracking import console


def evaluate(job: Job, weights: Weights, training_scenes: bool = False, in_full: bool = True) -> dict[str, float]:
    """Writes results.json and returns the metrics. `in_full` adds the table and the videos that were asked for."""
    began = time.perf_counter()
    training_scenes = training_scenes or job.config.eval.training_scenes
    splits: list[Split] = ["validation", "train"] if training_scenes else ["validation"]
    specs = _specs(job, splits, job.folder.videos(weights.step) if in_full else None)
    outcomes: list[Outcome] = []
    with console.progress("evaluating", len(specs), "episode", brief=not in_full) as bar:

        def record(outcome: Outcome) -> None:
            outcomes.append(outcome)
            bar.update()

        busy = job.ranks.play(specs, record)
    for outcome in outcomes:
        if outcome.skipped:
            spec = outcome.spec
            console.warn(
                f"Skipped, and not scored: task {spec.task}, {spec.split} trial {spec.trial}: {outcome.skipped}"
            )
    results = build_results(job, weights, outcomes)
    job.folder.write_results(results)
    if in_full:
        console.say(format_table(results))
    return {
        "eval/success_rate": results["success_rate"],
        "eval/interval_low": results["interval"][0],
        "eval/interval_high": results["interval"][1],
        **({"eval/train_success_rate": results["training_scenes"]["success_rate"]} if training_scenes else {}),
        **({"eval/mean_success_rate": results["mean_success_rate"]} if "mean_success_rate" in results else {}),
        "time/eval": time.perf_counter() - began,
        "time/eval_simulator": busy.simulator,
        "time/eval_inference": busy.inference,
    }


def _specs(job: Job, splits: list[Split], videos: Path | None) -> list[EpisodeSpec]:
    settings, suite = job.config.eval, job.suite
    specs: list[EpisodeSpec] = []
    for split in splits:
        trials = min(settings.trials, suite.scene_count(split) or settings.trials)
        for task in suite.select_tasks(settings.tasks):
            name = re.sub(r"\W+", "_", suite.tasks[task])[:50]
            for trial in range(trials):
                filmed = videos is not None and split == "validation" and trial < settings.videos
                video = videos / f"task{task}_{name}_trial{trial}" if videos and filmed else None
                specs.append(EpisodeSpec(len(specs), split, task, trial, video=video))
    return specs
