"""`vla-rl eval`, and the validations of `train` and `sft`. Each runs every (task, trial) exactly once."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from vla_rl.driver.eval_specs import eval_specs
from vla_rl.driver.eval_videos import missing_outcomes, with_videos
from vla_rl.driver.job import PolicyJob
from vla_rl.driver.printout import format_results
from vla_rl.driver.provenance import describe_cost
from vla_rl.driver.results import build_results, kind_of, read_baseline, score
from vla_rl.episode import BusySeconds, EpisodeSpec, Outcome
from vla_rl.errors import RunError
from vla_rl.jobs import EVAL
from vla_rl.reports import parts
from vla_rl.reports.results import Results, Weights
from vla_rl.runs.folder import INCOMPLETE, RESULTS, START_INCOMPLETE, START_RESULTS
from vla_rl.suite import Scenes, held_out_count
from vla_rl.utils import console, disk

_KEPT = ("success", "reward", "steps", "skipped")


class EvalJob(PolicyJob):
    kind = EVAL
    splits: ClassVar[list[Scenes]] = ["validation", "train"]

    def run(self) -> None:
        _evaluate(self, self.initial_weights, {"step": 0, "env_steps": 0}, self.splits, in_full=True, final=True)

    def saved_work(self) -> int:
        return len(self.folder.episodes.rows)


class ValOnlyJob(EvalJob):
    flags = ("--val-only",)
    splits: ClassVar[list[Scenes]] = ["validation"]


def validate(job: PolicyJob, weights: Weights, row: dict[str, Any], every: int, last: bool) -> None:
    """A validation during training, where `every` is the steps between two.

    With eval.held_out, only the first and the last use the scored scenes.
    """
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
    count, videos = job.config.eval.videos * in_full, job.folder.videos(weights.step)
    specs = with_videos(eval_specs(job.config, job.suite, splits), count, videos, job.suite.tasks)
    outcomes, busy = _roll_out(job, weights.step, specs, brief=not in_full)
    for outcome in outcomes:
        if outcome.skipped:
            spec, kind = outcome.spec, kind_of(outcome.spec)
            scene = f"task {spec.task}, {spec.split} trial {spec.trial}" + (f" ({kind} shift)" if kind else "")
            console.warn(f"Skipped, and not scored: {scene}: {outcome.skipped}")
    row = row | {"eval/unplayed": sum(outcome.fault is not None for outcome in outcomes)}
    row |= {"time/eval": time.perf_counter() - began, "time/eval_simulator": busy[0], "time/eval_inference": busy[1]}
    held_out = [outcome for outcome in outcomes if outcome.spec.split == "held_out"]
    scored = [outcome for outcome in outcomes if outcome.spec.split != "held_out"]
    abandoned = [outcome for outcome in (scored if final else outcomes) if outcome.fault]
    baseline, monitored = read_baseline(job) if weights.step else None, None
    if None in (kinds := {kind_of(outcome.spec) for outcome in held_out if outcome.is_scored}):
        training = [outcome for outcome in scored if outcome.spec.split == "train" and outcome.is_scored]
        held_out = [outcome for outcome in held_out if kind_of(outcome.spec) in kinds]
        monitored = score(job, held_out, training, baseline.held_out_scenes if baseline else None)
        row |= parts.metrics("eval", monitored) | parts.task_metrics(monitored) | {"eval/held_out": 1}
    if "validation" in splits:
        try:
            results = build_results(job, weights, scored, baseline)
        except RunError as error:
            if final or not abandoned:
                raise
            console.warn(str(error))
            return job.log(row)
        if monitored and weights.step == 0:
            results.held_out_scenes = monitored
        results.commit, results.cost = job.claim.record.jobs[-1].commit, describe_cost(job, row)
        file = _write(job, results, final)
        if in_full:
            console.say(format_results(results))
        row |= parts.metrics("test" if "held_out" in splits else "eval", results)
        row |= {} if "held_out" in splits else parts.task_metrics(results)
        if count and (more := missing_outcomes(scored, videos, job.suite.tasks)):
            job.ranks.roll_out(more, lambda _: None)
    job.log(row)
    if abandoned and final:
        raise RunError(f"{_explain_incomplete(job, abandoned, len(scored))}\nThe others are scored in {file}.")
    if abandoned:
        console.warn(_explain_incomplete(job, abandoned, len(specs)))


def _write(job: PolicyJob, results: Results, final: bool) -> Path:
    """An incomplete evaluation gets another file name, so that a results.json is always complete."""
    folder = job.folder.path
    complete = not any(scores.given_up for scores in (results, results.training_scenes) if scores)
    file = folder / (RESULTS if complete else INCOMPLETE)

    def write() -> None:
        results.write(file)
        if complete:
            (folder / INCOMPLETE).unlink(missing_ok=True)

    if final:
        disk.retry("write the results", write, job.config.faults.disk_timeout)
    else:
        with contextlib.suppress(OSError):  # the loggers have the score, and the next results replace these
            if results.checkpoint.step == 0:
                results.write(folder / (START_RESULTS if complete else START_INCOMPLETE))
            write()
    return file


def _roll_out(
    job: PolicyJob, step: int, specs: Sequence[EpisodeSpec], brief: bool
) -> tuple[list[Outcome], BusySeconds]:
    """Each episode is logged as it ends, so that an interrupted evaluation runs only the remaining ones."""
    journal = job.folder.episodes
    journal.keep(lambda row: row["step"] == step)
    finished = {(row.get("split"), row.get("task"), row.get("trial"), row.get("shift")): row for row in journal.rows}
    outcomes, rest = [], []
    for spec in specs:
        if row := finished.get((spec.split, spec.task, spec.trial, kind_of(spec))):
            outcomes.append(Outcome(spec, *(row[key] for key in _KEPT)))
        else:
            rest.append(spec)
    if outcomes:
        console.say(f"{len(outcomes)} of the {len(specs)} episodes have already been run.")
    with console.progress("evaluating", len(specs), "episode", len(outcomes), brief) as bar:

        def record(outcome: Outcome) -> None:
            outcomes.append(outcome)
            bar.update()
            job.claim.note_time(min_seconds=10)
            if not outcome.fault:
                scene = {"split": outcome.spec.split, "task": outcome.spec.task, "trial": outcome.spec.trial}
                kept = {key: getattr(outcome, key) for key in _KEPT}
                journal.append({"step": step, **scene, "shift": kind_of(outcome.spec), **kept})

        return outcomes, job.ranks.roll_out(rest, record)


def _explain_incomplete(job: PolicyJob, abandoned: Sequence[Outcome], total: int) -> str:
    lines = [f"  {outcome.fault}" for outcome in abandoned[:10]] + ["  ..."] * (len(abandoned) > 10)
    return (
        f"The evaluation is incomplete: {len(abandoned)} of {total} episodes could not be completed in "
        f"{job.config.faults.attempts} attempts, and are not scored. faults.jsonl has each attempt; the last were:\n"
        + "\n".join(lines)
    )
