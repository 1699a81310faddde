"""What a policy saw of its test set during training: the scored scenes, or some of the scored tasks."""

from collections.abc import Collection

from vla_rl.reports.results import Results, SuccessRate, Training
from vla_rl.reports.runs import Run

GROUPS = {"trained_tasks": "trained tasks", "unseen_tasks": "unseen tasks"}


def leak(run: Run) -> str | None:
    """Why its scored scenes were not new to the policy, or None if they were."""
    if (results := run.latest) is None:
        return None
    training = _training_on_this_suite(run, results)
    if (training and training.on_scored_scenes) or _suite_reports_overlap(training, results):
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


def _training_on_this_suite(run: Run, results: Results) -> Training | None:
    settings, protocol = run.training.settings if run.training else {}, results.protocol
    same_task = settings.get("env.task") == protocol["settings"].get("env.task")
    same_suite = same_task and settings.get("env.suite") == protocol.get("suite")
    return run.training if run.command != "eval" or same_suite else None


def task_groups(run: Run) -> dict[str, list[int]]:
    """The scored tasks by the keys of `GROUPS`. Empty unless the policy was trained on only some of them."""
    if (results := run.latest) is None:
        return {}
    chosen = run.settings.get("train.tasks") if results.trained_tasks else None
    if training := _training_on_this_suite(run, results):
        chosen = training.settings.get("train.tasks")
    if not isinstance(chosen, list):
        return {}
    named = set(map(str, chosen))
    trained = [task for task, name in results.task_names.items() if {str(task), name} & named]
    unseen = [task for task in results.task_names if task not in trained]
    return {"trained_tasks": trained, "unseen_tasks": unseen} if trained and unseen else {}


def group_rates(run: Run) -> dict[str, SuccessRate]:
    episodes = run.latest.episodes if run.latest else []
    return {
        group: SuccessRate.of([episode.success for episode in episodes if episode.task in tasks])
        for group, tasks in task_groups(run).items()
    }
