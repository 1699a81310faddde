"""results.json: a score, with all that stands behind it."""

import math
from collections.abc import Sequence
from importlib.metadata import version
from platform import python_version
from statistics import NormalDist
from typing import Any, NamedTuple

from vla_rl.rollout.trajectory import Outcome
from vla_rl.runtime.job import Job

FORMAT_VERSION = 1
_PACKAGES = ("vla-rl", "torch", "transformers", "timm", "gymnasium", "ray", "numpy")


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
    return {
        "format_version": FORMAT_VERSION,
        **_scores(validation, suite.tasks),
        **({"training_scenes": _scores(training, suite.tasks)} if training else {}),
        "protocol": {
            "suite": config.env.suite,
            "tasks": suite.select_tasks(config.eval.tasks),
            "trials": config.eval.trials,
            "max_steps": suite.max_steps,
            **suite.protocol(),
            "decoding": "greedy",
            **config.model.model_dump(exclude={"path"}),
            "chunk_length": suite.platform.chunk_length,
            "image_steps": suite.platform.image_steps,
            "device": config.device,
            "precision": config.precision,
            "deterministic": config.deterministic,
        },
        "versions": {"python": python_version(), **{name: version(name) for name in _PACKAGES + suite.packages}},
        "checkpoint": weights._asdict(),
        **({"trained_from": {"path": config.model.path, "sha256": job.checkpoint_sha256}} if weights.step else {}),
    }


def _scores(outcomes: Sequence[Outcome], names: Sequence[str]) -> dict[str, Any]:
    tasks = sorted({outcome.spec.task for outcome in outcomes})
    return {
        **_rate(outcomes),
        "tasks": [{"task": t, "name": names[t], **_rate([o for o in outcomes if o.spec.task == t])} for t in tasks],
        "episodes": [
            {"task": o.spec.task, "trial": o.spec.trial, "success": o.success, "steps": o.steps} for o in outcomes
        ],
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
    columns = [
        [f"{title} [95% interval]", *map(cell, scores["tasks"]), cell(scores)]
        for title, scores in splits.items()
        if scores
    ]
    columns.append(["task", *(f"{task['task']:<2} {task['name']}" for task in results["tasks"]), "all"])
    widths = [max(map(len, column)) for column in columns]
    rows = zip(*columns, strict=True)
    return "\n".join(["", *("    ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""])
