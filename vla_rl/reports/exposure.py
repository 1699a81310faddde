"""What a policy saw of its test set during training: the scored scenes, or some of the scored tasks."""

from collections.abc import Collection
from typing import Any

from vla_rl.reports import parts
from vla_rl.reports.members import share_a_suite
from vla_rl.reports.results import Results, Training
from vla_rl.reports.runs import Run


def leak(run: Run) -> str | None:
    """Why its scored scenes were not new to the policy, or None if they were."""
    if (results := run.latest) is None:
        return None
    is_related = run.training and share_a_suite(run.training.settings, _env_of(results))
    training = run.training if run.command != "eval" or is_related else None
    is_recorded = (training and training.on_scored_scenes) or results.trained_on_scored_variants
    if is_recorded or _suite_reports_overlap(training, results):
        return "trained on the scored scenes"
    if training and training.picked_on_scored_scenes:
        return "checkpoint picked on the scored scenes"
    return None


def validation_warnings(run: Run) -> list[str]:
    if run.best_step is None or not run.steps_validated_on_test:
        return []
    return ["It was validated on the scored scenes, so its best checkpoint was picked on them."]


def _suite_reports_overlap(training: Training | None, results: Results) -> bool:
    """LIBERO's and RoboTwin's training scenes may be the scored ones with other frames or instructions."""
    settings = training.settings if training else {}
    if results.trained_from and not settings:
        settings = {"env.train_starts": results.protocol.get("train_starts")}
    elif training and settings.get("demos.path") and training.command == "sft":
        return False
    remembered = any("trained with env.train_starts=benchmark" in warning for warning in results.warnings)
    if remembered or settings.get("env.train_starts") == "benchmark":
        return results.protocol["settings"].get("env.eval_starts") != "fresh" and "bddl_sha256" not in results.protocol
    return bool(results.trained_from) and warns_of_overlap(results.warnings)


def warns_of_overlap(warnings: Collection[str]) -> bool:
    return any("validation seeds are training seeds too" in warning for warning in warnings)


def _env_of(results: Results) -> dict[str, Any]:
    return {**results.protocol["settings"], "env.suite": results.protocol.get("suite")}


def _training_on_this_suite(run: Run, results: Results) -> Training | None:
    settings, scored = run.training.settings if run.training else {}, _env_of(results)
    same_suite = all(settings.get(key) == scored.get(key) for key in ("env.suite", "env.task"))
    return run.training if run.command != "eval" or same_suite else None


def task_groups(run: Run) -> dict[str, list[int]]:
    """The scored tasks by the keys of `parts.GROUPS`. Empty unless the policy was trained on only some of them."""
    if (results := run.latest) is None:
        return {}
    if recorded := parts.trained_groups(results.tasks):
        return recorded
    chosen = run.settings.get("train.tasks") if results.trained_tasks else None
    if training := _training_on_this_suite(run, results):
        chosen = training.settings.get("train.tasks")
    if not isinstance(chosen, list):
        return {}
    named = set(map(str, chosen))
    trained = [task for task, name in results.task_names.items() if {str(task), name} & named]
    unseen = sorted(results.task_names.keys() - set(trained))
    return {"trained_tasks": trained, "unseen_tasks": unseen} if trained and unseen else {}
