"""Plays every (task, trial) exactly once, on scenes and with noise that do not depend on the run's seed."""

import contextlib
import functools
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from vla_rl.driver.job import PolicyJob
from vla_rl.driver.results import Weights, build_results, format_table, score
from vla_rl.episode import Busy, EpisodeSpec, Outcome
from vla_rl.errors import RunError
from vla_rl.jobs import EVAL
from vla_rl.suite import Scenes, held_out_count, training_count
from vla_rl.utils import console, disk

_KEPT = ("success", "reward", "steps", "skipped")
_NOISE = {"validation": 0, "train": 1, "held_out": 2}  # each kind of scene samples with seeds of its own


class EvalJob(PolicyJob):
    kind = EVAL
    splits: ClassVar[list[Scenes]] = ["validation", "train"]

    def run(self) -> None:
        _evaluate(self, Weights.at_start(self), {"step": 0, "env_steps": 0}, self.splits, in_full=True, final=True)

    def saved_work(self) -> int:
        return len(self.folder.episodes.rows)


class ValOnlyJob(EvalJob):
    flags = "--val-only"
    splits: ClassVar[list[Scenes]] = ["validation"]


def validate(job: PolicyJob, weights: Weights, row: dict[str, Any], every: int, last: bool) -> None:
    """During training, with a validation `every` so many steps. Only the first and the last see the scored scenes."""
    in_full = last or weights.step == 0
    splits: list[Scenes] = ["validation"]
    if every and job.config.eval.held_out:
        splits = ["held_out"] if held_out_count(job.config, job.suite) else []
        splits += ["validation"] if in_full else []
    if splits:
        _evaluate(job, weights, row, splits, in_full, final=last)
    else:
        job.log(row)


def _evaluate(
    job: PolicyJob, weights: Weights, row: dict[str, Any], splits: list[Scenes], in_full: bool, final: bool
) -> None:
    """`in_full` adds the table and the videos that were asked for. A `final` evaluation has to be whole, and saved."""
    began = time.perf_counter()
    if job.config.eval.training_scenes and "train" not in splits:
        splits = [*splits, "train"]
    specs = _specs(job, splits, job.folder.videos(weights.step) if in_full else None)
    outcomes, busy = _play(job, weights.step, specs, brief=not in_full)
    for outcome in outcomes:
        if outcome.skipped:
            spec = outcome.spec
            console.warn(
                f"Skipped, and not scored: task {spec.task}, {spec.split} trial {spec.trial}: {outcome.skipped}"
            )
    row = row | {"eval/unplayed": sum(outcome.fault is not None for outcome in outcomes)}
    row |= {"time/eval": time.perf_counter() - began, "time/eval_simulator": busy[0], "time/eval_inference": busy[1]}
    held_out = [outcome for outcome in outcomes if outcome.spec.split == "held_out"]
    scored = [outcome for outcome in outcomes if outcome.spec.split != "held_out"]
    unplayed = [outcome for outcome in (scored if final else outcomes) if outcome.fault]
    if any(outcome.is_scored for outcome in held_out):
        training = [outcome for outcome in scored if outcome.spec.split == "train" and outcome.is_scored]
        row |= _metrics("eval", score(job, held_out, training)) | {"eval/held_out": 1}
    if "validation" in splits:
        try:
            results = build_results(job, weights, scored)
        except RunError as error:
            if final or not unplayed:
                raise
            console.warn(str(error))
            return job.log(row)
        file = _write(job, results, final)
        if in_full:
            console.say(format_table(results))
        row |= _metrics("test" if "held_out" in splits else "eval", results)
    job.log(row)
    if unplayed and final:
        raise RunError(f"{_say_unplayed(job, unplayed, len(scored))}\nThe others are scored in {file}.")
    if unplayed:
        console.warn(_say_unplayed(job, unplayed, len(specs)))


def _write(job: PolicyJob, results: dict[str, Any], final: bool) -> Path | None:
    is_whole = not (results["unplayed"] or results.get("training_scenes", {}).get("unplayed"))
    write = functools.partial(job.folder.write_results, results, is_whole)
    if final:
        return disk.insist("write the results", write, job.config.faults.disk_timeout)
    with contextlib.suppress(OSError):  # the loggers have the score, and the next results replace these
        if is_whole and results["checkpoint"]["step"] == 0:
            job.folder.write_start_results(results)
        return write()
    return None


def _play(job: PolicyJob, step: int, specs: Sequence[EpisodeSpec], brief: bool) -> tuple[list[Outcome], Busy]:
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

        return outcomes, job.ranks.roll_out(rest, record)


def _metrics(prefix: str, scores: dict[str, Any]) -> dict[str, float]:
    metrics = {
        "success_rate": scores["success_rate"],
        "interval_low": scores["interval"][0],
        "interval_high": scores["interval"][1],
        "train_success_rate": scores.get("training_scenes", {}).get("success_rate"),
        "mean_success_rate": scores.get("mean_success_rate"),
        "trained_tasks_success_rate": scores.get("trained_tasks", {}).get("success_rate"),
        "unseen_tasks_success_rate": scores.get("unseen_tasks", {}).get("success_rate"),
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items() if value is not None}


def _say_unplayed(job: PolicyJob, unplayed: Sequence[Outcome], total: int) -> str:
    lines = [f"  {outcome.fault}" for outcome in unplayed[:10]] + ["  ..."] * (len(unplayed) > 10)
    return (
        f"The evaluation is incomplete: {len(unplayed)} of {total} episodes could not be played in "
        f"{job.config.faults.attempts} attempts, and are not scored. faults.jsonl has each attempt; the last were:\n"
        + "\n".join(lines)
    )


def _specs(job: PolicyJob, splits: list[Scenes], videos: Path | None) -> list[EpisodeSpec]:
    settings, suite = job.config.eval, job.suite
    specs: list[EpisodeSpec] = []
    counts = {
        "validation": suite.scene_count("validation") or settings.trials,
        "train": training_count(job.config, suite),
        "held_out": held_out_count(job.config, suite),
    }
    trained = suite.select_tasks(job.config.train.tasks)
    for split in splits:
        trials = min(settings.trials, counts[split])
        for task in suite.select_tasks(settings.tasks):
            if split == "train" and task not in trained:
                continue
            name = re.sub(r"\W+", "_", suite.tasks[task])[:50]
            for trial in range(trials):
                filmed = videos is not None and split == "validation" and trial < settings.videos
                video = videos / f"task{task}_{name}_trial{trial}" if videos and filmed else None
                # The final 2 keeps this noise apart from that of training.
                noise = (_NOISE[split], task, trial, 2) if settings.temperature else None
                specs.append(EpisodeSpec(len(specs), split, task, trial, noise, video, settings.temperature))
    return specs
