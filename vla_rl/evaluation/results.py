"""results.json: a score, with all that stands behind it."""

import math
from collections.abc import Sequence
from importlib.metadata import version
from platform import python_version
from statistics import NormalDist
from typing import Any, NamedTuple

from vla_rl.errors import RunError
from vla_rl.protocols import name_protocol, suite_settings
from vla_rl.reading.results import FORMAT_VERSION, PACKAGES
from vla_rl.rollout.trajectory import Outcome
from vla_rl.runtime.job import Job


class Weights(NamedTuple):
    """What was scored. Weights between two checkpoints have no path and no hash."""

    step: int
    path: str | None = None
    sha256: str | None = None

    @classmethod
    def at_start(cls, job: Job) -> "Weights":
        return cls(0, job.config.model.path, job.checkpoint_sha256)


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """The 95% interval of a success rate. Unlike the normal one, it holds near 0 and 1."""
    z = NormalDist().inv_cdf(0.975)
    centre = (successes + z * z / 2) / (episodes + z * z)
    half = z * math.sqrt(successes * (episodes - successes) / episodes + z * z / 4) / (episodes + z * z)
    return (0.0 if successes == 0 else centre - half), (1.0 if successes == episodes else centre + half)


def build_results(job: Job, weights: Weights, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    config, suite = job.config, job.suite
    ordered = sorted(outcomes, key=lambda outcome: outcome.spec.id)
    validation, training = ([o for o in ordered if o.spec.split == split] for split in ("validation", "train"))
    scores = _scores(validation, suite.tasks)
    if training:
        scores["training_scenes"] = _scores(training, suite.tasks)
    if config.eval.training_scenes:
        scores["mean_success_rate"] = (scores["success_rate"] + scores["training_scenes"]["success_rate"]) / 2
    unplayed = sum(outcome.fault is not None for outcome in outcomes)
    return {
        "format_version": FORMAT_VERSION,
        "warnings": job.warnings + ([f"Incomplete: {unplayed} episodes could not be played."] if unplayed else []),
        **scores,
        "faults": job.count_faults(),
        "protocol": {
            **name_protocol(config, suite)._asdict(),
            "suite": config.env.suite,
            "settings": suite_settings(config),
            "tasks": suite.select_tasks(config.eval.tasks),
            "trials": config.eval.trials,
            "max_steps": suite.max_steps,
            **suite.protocol(config.eval.trials),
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
        **({"trained_from": {"path": config.model.path, "sha256": job.checkpoint_sha256}} if weights.step else {}),
    }


def _scores(outcomes: Sequence[Outcome], names: Sequence[str]) -> dict[str, Any]:
    first, skipped, unplayed = outcomes[0], [o for o in outcomes if o.skipped], [o for o in outcomes if o.fault]
    outcomes = [o for o in outcomes if not (o.skipped or o.fault)]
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
            columns.append([f"{title} [95% interval]", *(cells.get(task, "skipped") for task in names), cell(scores)])
    columns.append(["task", *(f"{task:<2} {name}" for task, name in names.items()), "all"])
    widths = [max(map(len, column)) for column in columns]
    lines = ["    ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    if "mean_success_rate" in results:
        lines.append(f"{results['mean_success_rate']:6.1%} is the mean of the two")
    return "\n".join(["", *lines, *results["warnings"], ""])
