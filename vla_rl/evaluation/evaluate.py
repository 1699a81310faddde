"""Plays every (task, trial) exactly once, on scenes and with noise that do not depend on the run's seed."""

import contextlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl.errors import RunError
from vla_rl.evaluation.results import Weights, build_results, format_table
from vla_rl.rollout.trajectory import Busy, Outcome
from vla_rl.runtime.job import Job
from vla_rl.suite import EpisodeSpec, Split
from vla_rl.tracking import console, disk

_KEPT = ("success", "reward", "steps", "skipped")


def evaluate(
    job: Job,
    weights: Weights,
    row: dict[str, Any],
    training_scenes: bool = False,
    in_full: bool = True,
    final: bool = True,
) -> None:
    """Writes the results, and logs `row` with the scores.

    `in_full` adds the table and the videos that were asked for. A `final` evaluation has to be whole, and saved.
    """
    began = time.perf_counter()
    training_scenes = training_scenes or job.config.eval.training_scenes
    splits: list[Split] = ["validation", "train"] if training_scenes else ["validation"]
    specs = _specs(job, splits, job.folder.videos(weights.step) if in_full else None)
    outcomes, busy = _play(job, weights.step, specs, brief=not in_full)
    for outcome in outcomes:
        if outcome.skipped:
            spec = outcome.spec
            console.warn(
                f"Skipped, and not scored: task {spec.task}, {spec.split} trial {spec.trial}: {outcome.skipped}"
            )
    unplayed = [outcome for outcome in outcomes if outcome.fault]
    try:
        results = build_results(job, weights, outcomes)
    except RunError as error:
        if final or not unplayed:
            raise
        console.warn(str(error))
        return job.log(row | {"eval/unplayed": len(unplayed)})
    if final:
        timeout = job.config.faults.disk_timeout
        file = disk.insist("write the results", lambda: job.folder.write_results(results, not unplayed), timeout)
    else:
        with contextlib.suppress(OSError):  # the loggers have the score, and the next results replace these
            job.folder.write_results(results, not unplayed)
    if in_full:
        console.say(format_table(results))
    times = {"time/eval": time.perf_counter() - began, "time/eval_simulator": busy[0], "time/eval_inference": busy[1]}
    job.log(row | _metrics(results) | {"eval/unplayed": len(unplayed)} | times)
    if unplayed and final:
        raise RunError(f"{_say_unplayed(job, unplayed, len(specs))}\nThe others are scored in {file}.")
    if unplayed:
        console.warn(_say_unplayed(job, unplayed, len(specs)))


def _play(job: Job, step: int, specs: Sequence[EpisodeSpec], brief: bool) -> tuple[list[Outcome], Busy]:
    """Each episode is written down as it ends, and an evaluation that was interrupted plays only the rest."""
    journal = job.folder.episodes
    journal.keep(lambda row: row["step"] == step)
    played = {(row.get("split"), row.get("task"), row.get("trial")): row for row in journal.rows}
    outcomes, rest = [], []
    for spec in specs:
        if row := played.get((spec.split, spec.task, spec.trial)):
            outcomes.append(Outcome(spec, *(row[key] for key in _KEPT)))
        else:
            rest.append(spec)
    if outcomes:
        console.say(f"{len(outcomes)} of the {len(specs)} episodes have been played before.")
    with console.progress("evaluating", len(specs), "episode", len(outcomes), brief) as bar:

        def record(outcome: Outcome) -> None:
            outcomes.append(outcome)
            bar.update()
            if not outcome.fault:
                scene = {"split": outcome.spec.split, "task": outcome.spec.task, "trial": outcome.spec.trial}
                journal.append({"step": step, **scene, **{key: getattr(outcome, key) for key in _KEPT}})

        return outcomes, job.ranks.play(rest, record)


def _metrics(results: dict[str, Any]) -> dict[str, float]:
    metrics = {
        "eval/success_rate": results["success_rate"],
        "eval/interval_low": results["interval"][0],
        "eval/interval_high": results["interval"][1],
        "eval/train_success_rate": results.get("training_scenes", {}).get("success_rate"),
        "eval/mean_success_rate": results.get("mean_success_rate"),
    }
    return {key: value for key, value in metrics.items() if value is not None}


def _say_unplayed(job: Job, unplayed: Sequence[Outcome], total: int) -> str:
    lines = [f"  {outcome.fault}" for outcome in unplayed[:10]] + ["  ..."] * (len(unplayed) > 10)
    return (
        f"The evaluation is incomplete: {len(unplayed)} of {total} episodes could not be played in "
        f"{job.config.faults.attempts} attempts, and are not scored. faults.jsonl has each attempt; the last were:\n"
        + "\n".join(lines)
    )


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
                # The final 2 keeps this noise apart from that of training.
                noise = (int(split == "train"), task, trial, 2) if settings.temperature else None
                specs.append(EpisodeSpec(len(specs), split, task, trial, noise, video, settings.temperature))
    return specs
