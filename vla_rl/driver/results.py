"""Turns the outcomes of an evaluation into results."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

from vla_rl.config.schema import Config
from vla_rl.driver.job import PolicyJob
from vla_rl.driver.leaks import mark_leaks
from vla_rl.driver.provenance import describe_training, shifts_in_training
from vla_rl.episode import EpisodeSpec, Outcome
from vla_rl.errors import InputError, RunError
from vla_rl.protocols.naming import describe_protocol
from vla_rl.reports import parts
from vla_rl.reports.results import (
    FORMAT_VERSION,
    PACKAGES,
    Member,
    Origin,
    Results,
    Scores,
    Task,
    Weights,
    read_results,
)
from vla_rl.reports.roles import SHORT_KEYS
from vla_rl.runs.folder import START_INCOMPLETE, START_RESULTS
from vla_rl.suite import Suite


def build_results(
    job: PolicyJob, weights: Weights, outcomes: Sequence[Outcome], baseline: Results | None = None
) -> Results:
    config, suite = job.config, job.suite
    validation, training = ([o for o in outcomes if o.spec.split == split] for split in ("validation", "train"))
    scores = score(job, validation, training, baseline)
    abandoned = sum(outcome.fault is not None for outcome in outcomes)
    results = Results(
        format_version=FORMAT_VERSION,
        warnings=job.warnings + ([f"Incomplete: {abandoned} episodes could not be completed."] if abandoned else []),
        **{name: getattr(scores, name) for name in scores.model_fields_set},
        faults=job.count_faults(),
        protocol={
            **_protocol(config, suite),
            "decoding": "sampled" if config.eval.temperature else "greedy",
            **({"temperature": config.eval.temperature} if config.eval.temperature else {}),
            **{k if k in SHORT_KEYS else f"model.{k}": v for k, v in job.checkpoint.recorded_settings().items()},
            "platform": job.checkpoint.platform.model_dump(),
            "device": config.device,
            "precision": config.precision,
            "deterministic": config.deterministic,
        },
        shifts_in_training=shifts_in_training(job, is_trained=weights.step > 0),
        versions={"python": python_version(), **{name: version(name) for name in PACKAGES}} | job.simulator_versions,
        checkpoint=weights,
        training=describe_training(job, weights.step),
    )
    if members := _members(config, suite):
        results.suites = members
    mark_leaks(results, job)
    if scores.shifts:
        results.shift_settings = _shift_settings(config)
    if weights.step and job.kind.from_scratch(config):
        results.trained_from = Origin(path=None, sha256=None, architecture=config.model.path)
    elif weights.step:
        results.trained_from = Origin(path=config.model.path, sha256=job.checkpoint_sha256)
    return results


def _protocol(config: Config, suite: Suite) -> dict[str, Any]:
    return {
        **describe_protocol(config, suite),
        "tasks": suite.select_tasks(config.eval.tasks),
        "trials": config.eval.trials,
        "max_steps": suite.max_steps,
        **suite.protocol(config.eval.trials),
        **({"success_at_end": True} if suite.success_at_end else {}),
    }


def _members(config: Config, suite: Suite) -> list[Member]:
    """Empty for a single suite."""
    found: dict[Suite, dict[int, tuple[int, str]]] = defaultdict(dict)
    for task in suite.select_tasks(config.eval.tasks):
        member, index = suite.locate(task)
        if member is not suite:
            found[member][task] = index, member.tasks[index]
    return [
        Member(protocol=_protocol(suite.config_of(member, config), member), tasks=tasks)
        for member, tasks in found.items()
    ]


def _shift_settings(config: Config) -> dict[str, Any]:
    return {"shifts.eval_severity": config.shifts.eval_severity}


def read_baseline(job: PolicyJob) -> Results | None:
    """The run's evaluation before training, unless its scenes or its decoding have changed since."""
    if any(change["key"].startswith(("env.", "protocol", "eval.temperature")) for change in job.claim.record.changes):
        return None
    baseline = read_start_results(job.folder.path)
    if baseline and baseline.shift_settings != _shift_settings(job.config):
        for scores in filter(None, (baseline, baseline.held_out_scenes)):
            scores.shifts = {}
    return baseline


def read_start_results(folder: Path) -> Results | None:
    for name in (START_RESULTS, START_INCOMPLETE):
        with contextlib.suppress(InputError, OSError):  # a run need not validate at its start
            return read_results(folder / name)
    return None


def kind_of(spec: EpisodeSpec) -> str | None:
    """An evaluation applies one kind of shift at a time."""
    return spec.shift.kinds[0] if spec.shift else None


def score(
    job: PolicyJob, outcomes: Sequence[Outcome], on_training_scenes: Sequence[Outcome], baseline: Scores | None = None
) -> Scores:
    """The score is that of the clean scenes. Groups of tasks and kinds of shift also get their own."""
    by_kind = defaultdict(list)
    for outcome in outcomes:
        by_kind[kind_of(outcome.spec)].append(outcome)
    scores = _scores(by_kind.pop(None), job.suite.tasks)
    _describe_tasks(scores.tasks, job.config, job.suite)
    episodes = parts.split(scores)
    for group in parts.trained_groups(scores.tasks):
        setattr(scores, group, parts.group_score(episodes[group]))
    labels: dict[str, dict[str, Any]] = defaultdict(dict)
    for label, value in parts.label_groups(scores.tasks):
        labels[label][value] = parts.group_score(episodes[parts.label_key(label, value)])
    if labels:
        scores.labels = dict(labels)
    if mean := parts.mean_over_suites(scores.episodes, scores.tasks):
        scores.mean_over_suites = mean
    if by_kind:
        scores.shifts = {k: _scores(by_kind[k], job.suite.tasks) for k in job.config.shifts.eval if k in by_kind}
    if baseline:
        scores.since_start = parts.changes(baseline, scores)
    if on_training_scenes:
        scores.training_scenes = training = _scores(on_training_scenes, job.suite.tasks)
        if job.config.eval.training_scenes:
            scores.mean_success_rate = ((scores.trained_tasks or scores).success_rate + training.success_rate) / 2
    return scores


def _describe_tasks(tasks: Sequence[Task], config: Config, suite: Suite) -> None:
    """Only what is unusual is set, and so written."""
    trained, longest = set(suite.select_tasks(config.train.tasks)), suite.max_steps
    has_both = len({task.task in trained for task in tasks}) == 2
    for task in tasks:
        if labels := suite.task_labels(task.task):
            task.labels = {str(label): str(value) for label, value in labels.items()}
        if has_both:
            task.trained = task.task in trained
        if (horizon := suite.horizon(task.task)) != longest:
            task.horizon = horizon
        if original := suite.original(task.task):
            task.original = original


def _scores(outcomes: Sequence[Outcome], names: Sequence[str]) -> Scores:
    outcomes = sorted(outcomes, key=lambda outcome: outcome.spec.id)
    first, scored = outcomes[0], [o for o in outcomes if o.is_scored]
    if not scored:
        under = f" under the {kind} shift" if (kind := kind_of(first.spec)) else ""
        raise RunError(f"None of the {first.spec.split} scenes can be run{under}: {first.skipped or first.fault}")
    by_task = defaultdict(list)
    for outcome in scored:
        by_task[outcome.spec.task].append(outcome.success)
    return Scores.of(
        [o.success for o in scored],
        tasks_above_zero=sum(map(any, by_task.values())) / len(by_task),
        tasks=[Task.of(by_task[task], task=task, name=names[task]) for task in sorted(by_task)],
        episodes=[{"task": o.spec.task, "trial": o.spec.trial, "success": o.success, "steps": o.steps} for o in scored],
        skipped=[{"task": o.spec.task, "trial": o.spec.trial, "reason": o.skipped} for o in outcomes if o.skipped],
        unplayed=[{"task": o.spec.task, "trial": o.spec.trial, "reason": o.fault} for o in outcomes if o.fault],
    )
