"""Runs every (task, trial) exactly once, on scenes and with noise that do not depend on the run's seed."""

import contextlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from vla_rl.driver.job import PolicyJob
from vla_rl.driver.results import build_results, format_table, score
from vla_rl.episode import BusySeconds, EpisodeSpec, Outcome
from vla_rl.errors import RunError
from vla_rl.jobs import EVAL
from vla_rl.reports.results import Results, Scores, Weights
from vla_rl.runs.folder import INCOMPLETE, RESULTS, START_RESULTS
from vla_rl.suite import Scenes, held_out_count, training_count
from vla_rl.utils import console, disk

_KEPT = ("success", "reward", "steps", "skipped")
_NOISE = {"validation": 0, "train": 1, "held_out": 2}  # each kind of scene samples with seeds of its own


class EvalJob(PolicyJob):
    kind = EVAL
    splits: ClassVar[list[Scenes]] = ["validation", "train"]

    def run(self) -> None:
        _evaluate(self, self.initial_weights, {"step": 0, "env_steps": 0}, self.splits, in_full=True, final=True)

    def saved_work(self) -> int:
        return len(self.folder.episodes.rows)


class ValOnlyJob(EvalJob):
    flags = "--val-only"
    splits: ClassVar[list[Scenes]] = ["validation"]


def validate(job: PolicyJob, weights: Weights, row: dict[str, Any], every: int, last: bool) -> None:
    """One of the validations that run `every` so many training steps. Only the first and last use the scored scenes."""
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
    """`in_full` adds the table and the videos that were asked for. A `final` evaluation must be complete, and saved."""
    began = time.perf_counter()
    if job.config.eval.training_scenes and "train" not in splits:
        splits = [*splits, "train"]
    specs = _specs(job, splits, job.folder.videos(weights.step) if in_full else None)
    outcomes, busy = _roll_out(job, weights.step, specs, brief=not in_full)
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
    abandoned = [outcome for outcome in (scored if final else outcomes) if outcome.fault]
    if any(outcome.is_scored for outcome in held_out):
        training = [outcome for outcome in scored if outcome.spec.split == "train" and outcome.is_scored]
        row |= _metrics("eval", score(job, held_out, training)) | {"eval/held_out": 1}
    if "validation" in splits:
        try:
            results = build_results(job, weights, scored)
        except RunError as error:
            if final or not abandoned:
                raise
            console.warn(str(error))
            return job.log(row)
        file = _write(job, results, final)
        if in_full:
            console.say(format_table(results))
        row |= _metrics("test" if "held_out" in splits else "eval", results)
    job.log(row)
    if abandoned and final:
        raise RunError(f"{_explain_incomplete(job, abandoned, len(scored))}\nThe others are scored in {file}.")
    if abandoned:
        console.warn(_explain_incomplete(job, abandoned, len(specs)))


def _write(job: PolicyJob, results: Results, final: bool) -> Path:
    """An incomplete evaluation gets another file name, so that a results.json is always complete."""
    folder = job.folder.path
    complete = not any(scores.unplayed for scores in (results, results.training_scenes) if scores)
    file = folder / (RESULTS if complete else INCOMPLETE)

    def write() -> None:
        results.write(file)
        if complete:
            (folder / INCOMPLETE).unlink(missing_ok=True)

    if final:
        disk.retry("write the results", write, job.config.faults.disk_timeout)
    else:
        with contextlib.suppress(OSError):  # the loggers have the score, and the next results replace these
            if complete and results.checkpoint.step == 0:
                results.write(folder / START_RESULTS)
            write()
    return file


def _roll_out(
    job: PolicyJob, step: int, specs: Sequence[EpisodeSpec], brief: bool
) -> tuple[list[Outcome], BusySeconds]:
    """Each episode is logged as it ends, so that an interrupted evaluation runs only the remaining ones."""
    journal = job.folder.episodes
    journal.keep(lambda row: row["step"] == step)
    finished = {(row.get("split"), row.get("task"), row.get("trial")): row for row in journal.rows}
    outcomes, rest = [], []
    for spec in specs:
        if row := finished.get((spec.split, spec.task, spec.trial)):
            outcomes.append(Outcome(spec, *(row[key] for key in _KEPT)))
        else:
            rest.append(spec)
    if outcomes:
        console.say(f"{len(outcomes)} of the {len(specs)} episodes have already been run.")
    with console.progress("evaluating", len(specs), "episode", len(outcomes), brief) as bar:

        def record(outcome: Outcome) -> None:
            outcomes.append(outcome)
            bar.update()
            if not outcome.fault:
                scene = {"split": outcome.spec.split, "task": outcome.spec.task, "trial": outcome.spec.trial}
                journal.append({"step": step, **scene, **{key: getattr(outcome, key) for key in _KEPT}})

        return outcomes, job.ranks.roll_out(rest, record)


def _metrics(prefix: str, scores: Scores) -> dict[str, float]:
    metrics = {
        "success_rate": scores.success_rate,
        "interval_low": scores.interval[0],
        "interval_high": scores.interval[1],
        "train_success_rate": scores.training_scenes.success_rate if scores.training_scenes else None,
        "mean_success_rate": scores.mean_success_rate,
        "trained_tasks_success_rate": scores.trained_tasks.success_rate if scores.trained_tasks else None,
        "unseen_tasks_success_rate": scores.unseen_tasks.success_rate if scores.unseen_tasks else None,
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items() if value is not None}


def _explain_incomplete(job: PolicyJob, abandoned: Sequence[Outcome], total: int) -> str:
    lines = [f"  {outcome.fault}" for outcome in abandoned[:10]] + ["  ..."] * (len(abandoned) > 10)
    return (
        f"The evaluation is incomplete: {len(abandoned)} of {total} episodes could not be completed in "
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
                has_video = split == "validation" and trial < settings.videos
                video = videos / f"task{task}_{name}_trial{trial}" if videos and has_video else None
                # The final 2 keeps this noise apart from that of training.
                noise = (_NOISE[split], task, trial, 2) if settings.temperature else None
                specs.append(EpisodeSpec(len(specs), split, task, trial, noise, video, settings.temperature))
    return specs
