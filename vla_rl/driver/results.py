"""Turns the outcomes of an evaluation into results, and prints them."""

from collections.abc import Sequence
from importlib.metadata import version
from platform import python_version

from vla_rl.driver.job import PolicyJob
from vla_rl.driver.provenance import describe_training
from vla_rl.episode import Outcome
from vla_rl.errors import RunError
from vla_rl.protocols.naming import describe_protocol
from vla_rl.reports.results import FORMAT_VERSION, PACKAGES, Origin, Results, Scores, SuccessRate, Task, Weights
from vla_rl.reports.roles import SHORT_KEYS


def build_results(job: PolicyJob, weights: Weights, outcomes: Sequence[Outcome]) -> Results:
    config, suite = job.config, job.suite
    scores = score(job, *([o for o in outcomes if o.spec.split == split] for split in ("validation", "train")))
    abandoned = sum(outcome.fault is not None for outcome in outcomes)
    results = Results(
        format_version=FORMAT_VERSION,
        warnings=job.warnings + ([f"Incomplete: {abandoned} episodes could not be completed."] if abandoned else []),
        **{name: getattr(scores, name) for name in scores.model_fields_set},
        faults=job.count_faults(),
        protocol={
            **describe_protocol(config, suite),
            "tasks": suite.select_tasks(config.eval.tasks),
            "trials": config.eval.trials,
            "max_steps": suite.max_steps,
            **suite.protocol(config.eval.trials),
            **({"success_at_end": True} if suite.success_at_end else {}),
            "decoding": "sampled" if config.eval.temperature else "greedy",
            **({"temperature": config.eval.temperature} if config.eval.temperature else {}),
            **{k if k in SHORT_KEYS else f"model.{k}": v for k, v in job.checkpoint.recorded_settings().items()},
            "platform": job.checkpoint.platform.model_dump(),
            "device": config.device,
            "precision": config.precision,
            "deterministic": config.deterministic,
        },
        versions={"python": python_version(), **{name: version(name) for name in PACKAGES}} | job.simulator_versions,
        checkpoint=weights,
        training=describe_training(job, weights.step),
    )
    if weights.step and job.kind.from_scratch(config):
        results.trained_from = Origin(path=None, sha256=None, architecture=config.model.path)
    elif weights.step:
        results.trained_from = Origin(path=config.model.path, sha256=job.checkpoint_sha256)
    return results


def score(job: PolicyJob, outcomes: Sequence[Outcome], on_training_scenes: Sequence[Outcome]) -> Scores:
    """If only some tasks were trained on, trained and unseen tasks also get separate scores."""
    scores, trained = _scores(outcomes, job.suite.tasks), job.suite.select_tasks(job.config.train.tasks)
    seen, unseen = ([e.success for e in scores.episodes if (e.task in trained) == side] for side in (True, False))
    if seen and unseen:
        scores.trained_tasks, scores.unseen_tasks = SuccessRate.of(seen), SuccessRate.of(unseen)
    if on_training_scenes:
        scores.training_scenes = training = _scores(on_training_scenes, job.suite.tasks)
        if job.config.eval.training_scenes:
            scores.mean_success_rate = ((scores.trained_tasks or scores).success_rate + training.success_rate) / 2
    return scores


def _scores(outcomes: Sequence[Outcome], names: Sequence[str]) -> Scores:
    outcomes = sorted(outcomes, key=lambda outcome: outcome.spec.id)
    first, scored = outcomes[0], [o for o in outcomes if o.is_scored]
    if not scored:
        raise RunError(f"None of the {first.spec.split} scenes can be run: {first.skipped or first.fault}")
    tasks = sorted({outcome.spec.task for outcome in scored})
    return Scores.of(
        [o.success for o in scored],
        tasks=[Task.of([o.success for o in scored if o.spec.task == t], task=t, name=names[t]) for t in tasks],
        episodes=[{"task": o.spec.task, "trial": o.spec.trial, "success": o.success, "steps": o.steps} for o in scored],
        skipped=[{"task": o.spec.task, "trial": o.spec.trial, "reason": o.skipped} for o in outcomes if o.skipped],
        unplayed=[{"task": o.spec.task, "trial": o.spec.trial, "reason": o.fault} for o in outcomes if o.fault],
    )


def format_table(results: Results) -> str:
    """Success per task, with the training scenes beside the validation scenes if both were run."""

    def cell(rate: SuccessRate) -> str:
        (low, high), fraction = rate.interval, f"{rate.successes}/{rate.count}"
        return f"{rate.success_rate:6.1%} {fraction:>9}  [{low:4.0%},{high:5.0%}]"

    splits = {"validation scenes": results, "training scenes": results.training_scenes}
    names = {task.task: task.name for scores in splits.values() if scores for task in scores.tasks}
    columns = []
    for title, scores in splits.items():
        if scores:
            cells = {task.task: cell(task) for task in scores.tasks}
            absent = {one.task for one in scores.skipped + scores.unplayed}
            rows = (cells.get(task, "skipped" if task in absent else "not trained on") for task in names)
            columns.append([f"{title} [95% interval]", *rows, cell(scores)])
    columns.append(["task", *(f"{task:<2} {name}" for task, name in names.items()), "all"])
    widths = [max(map(len, column)) for column in columns]
    lines = ["    ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    if results.trained_tasks and results.unseen_tasks:
        lines += [f"{cell(results.trained_tasks)}    trained tasks", f"{cell(results.unseen_tasks)}    unseen tasks"]
    if results.mean_success_rate is not None:
        lines.append(f"{results.mean_success_rate:6.1%} is the mean of validation and training scenes")
    return "\n".join(["", *lines, f"Protocol: {results.protocol_name}", *results.warnings, ""])
