"""results.json: a score, with all that stands behind it."""

from collections.abc import Sequence
from importlib.metadata import version
from platform import python_version
from typing import Any, NamedTuple

from vla_rl.driver.job import PolicyJob
from vla_rl.driver.provenance import describe_training
from vla_rl.episode import Outcome
from vla_rl.errors import RunError
from vla_rl.protocols.naming import describe_protocol
from vla_rl.reports.results import FORMAT_VERSION, PACKAGES
from vla_rl.utils.statistics import wilson_interval


class Weights(NamedTuple):
    """What was scored. Weights between two checkpoints have no path and no hash."""

    step: int
    path: str | None = None
    sha256: str | None = None

    @classmethod
    def at_start(cls, job: PolicyJob) -> "Weights":
        return cls(0, job.config.model.path, job.checkpoint_sha256)


def build_results(job: PolicyJob, weights: Weights, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    config, suite = job.config, job.suite
    scores = score(job, *([o for o in outcomes if o.spec.split == split] for split in ("validation", "train")))
    unplayed = sum(outcome.fault is not None for outcome in outcomes)
    return {
        "format_version": FORMAT_VERSION,
        "warnings": job.warnings + ([f"Incomplete: {unplayed} episodes could not be played."] if unplayed else []),
        **scores,
        "faults": job.count_faults(),
        "protocol": {
            **describe_protocol(config, suite),
            "tasks": suite.select_tasks(config.eval.tasks),
            "trials": config.eval.trials,
            "max_steps": suite.max_steps,
            **suite.protocol(config.eval.trials),
            **({"success_at_end": True} if suite.success_at_end else {}),
            "decoding": "sampled" if config.eval.temperature else "greedy",
            **({"temperature": config.eval.temperature} if config.eval.temperature else {}),
            **job.checkpoint.recorded_settings(),
            "platform": job.checkpoint.platform.model_dump(),
            "device": config.device,
            "precision": config.precision,
            "deterministic": config.deterministic,
        },
        "versions": {"python": python_version(), **{name: version(name) for name in PACKAGES}} | job.simulator_versions,
        "checkpoint": weights._asdict(),
        "training": describe_training(job, weights.step),
        **({"trained_from": _trained_from(job)} if weights.step else {}),
    }


def _trained_from(job: PolicyJob) -> dict[str, str | None]:
    if job.kind.from_scratch(job.config):
        return {"path": None, "sha256": None, "architecture": job.config.model.path}
    return {"path": job.config.model.path, "sha256": job.checkpoint_sha256}


def score(job: PolicyJob, outcomes: Sequence[Outcome], on_training_scenes: Sequence[Outcome]) -> dict[str, Any]:
    """Tasks that were trained on and tasks that were not are also given apart, if there are both."""
    scores, trained = _scores(outcomes, job.suite.tasks), job.suite.select_tasks(job.config.train.tasks)
    seen, unseen = ([o for o in outcomes if o.is_scored and (o.spec.task in trained) == side] for side in (True, False))
    if seen and unseen:
        scores |= {"trained_tasks": _rate(seen), "unseen_tasks": _rate(unseen)}
    if on_training_scenes:
        scores["training_scenes"] = _scores(on_training_scenes, job.suite.tasks)
        if job.config.eval.training_scenes:
            same_tasks = scores.get("trained_tasks", scores)
            scores["mean_success_rate"] = (same_tasks["success_rate"] + scores["training_scenes"]["success_rate"]) / 2
    return scores


def _scores(outcomes: Sequence[Outcome], names: Sequence[str]) -> dict[str, Any]:
    outcomes = sorted(outcomes, key=lambda outcome: outcome.spec.id)
    first, skipped, unplayed = outcomes[0], [o for o in outcomes if o.skipped], [o for o in outcomes if o.fault]
    outcomes = [o for o in outcomes if o.is_scored]
    if not outcomes:
        raise RunError(f"None of the {first.spec.split} scenes can be played: {first.skipped or first.fault}")
    tasks = sorted({outcome.spec.task for outcome in outcomes})
    return {
        **_rate(outcomes),
        "tasks": [{"task": t, "name": names[t], **_rate([o for o in outcomes if o.spec.task == t])} for t in tasks],
        "episodes": [
            {"task": o.spec.task, "trial": o.spec.trial, "success": o.success, "steps": o.steps} for o in outcomes
        ],
        "skipped": [{"task": o.spec.task, "trial": o.spec.trial, "reason": o.skipped} for o in skipped],
        "unplayed": [{"task": o.spec.task, "trial": o.spec.trial, "reason": o.fault} for o in unplayed],
    }


def _rate(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    successes, count = sum(outcome.success for outcome in outcomes), len(outcomes)
    interval = wilson_interval(successes, count)
    return {"success_rate": successes / count, "interval": interval, "successes": successes, "count": count}


def format_table(results: dict[str, Any]) -> str:
    """Success per task, with the training scenes beside the validation scenes if both were played."""

    def cell(score: dict[str, Any]) -> str:
        low, high = score["interval"]
        fraction = f"{score['successes']}/{score['count']}"
        return f"{score['success_rate']:6.1%} {fraction:>9}  [{low:4.0%},{high:5.0%}]"

    splits = {"validation scenes": results, "training scenes": results.get("training_scenes")}
    names = {task["task"]: task["name"] for scores in splits.values() if scores for task in scores["tasks"]}
    columns = []
    for title, scores in splits.items():
        if scores:
            cells = {task["task"]: cell(task) for task in scores["tasks"]}
            absent = {one["task"] for one in scores["skipped"] + scores["unplayed"]}
            rows = (cells.get(task, "skipped" if task in absent else "not trained on") for task in names)
            columns.append([f"{title} [95% interval]", *rows, cell(scores)])
    columns.append(["task", *(f"{task:<2} {name}" for task, name in names.items()), "all"])
    widths = [max(map(len, column)) for column in columns]
    lines = ["    ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    if "unseen_tasks" in results:
        lines += [f"{cell(results[f'{side}_tasks'])}    {side} tasks" for side in ("trained", "unseen")]
    if "mean_success_rate" in results:
        lines.append(f"{results['mean_success_rate']:6.1%} is the mean of validation and training scenes")
    lines.append(f"Protocol: {results['protocol']['name']}")
    return "\n".join(["", *lines, *results["warnings"], ""])
