"""What a policy saw of its test set during training: the scored scenes, or some of the scored tasks."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.reports import earlier, parts
from vla_rl.reports.members import share_a_suite, suite_keys
from vla_rl.reports.results import Results, Training
from vla_rl.reports.runs import Run, read_origin, read_run

SCORED_SCENES = "scored_scenes"  # key in a checkpoint's `trained_with`. Earlier releases did not write it
_TRAINED, _PICKED = "trained on the scored scenes", "checkpoint picked on the scored scenes"


class Exposure(NamedTuple):
    """The suites on whose scored scenes some weights were trained or picked, in any run. See `suite_keys`."""

    trained_on: set[str]
    picked_on: set[str]

    @classmethod
    def read(cls, trained_with: dict[str, Any]) -> "Exposure":
        record = trained_with.get(SCORED_SCENES)
        lists = (record.get(name) if isinstance(record, dict) else None for name in cls._fields)
        return cls(*(set(map(str, suites)) if isinstance(suites, list) else set() for suites in lists))

    def record(self) -> dict[str, Any]:
        return {SCORED_SCENES: {name: sorted(suites) for name, suites in self._asdict().items()}}


def exposure_of(checkpoint: Path, trained_with: dict[str, Any], suites: Collection[str] = ()) -> Exposure:
    """Its record, and what its run folder adds: a checkpoint is picked only after it was saved.

    An earlier release recorded env.train_starts=benchmark without the suite, so that counts for all of `suites`.
    """
    found, origin = Exposure.read(trained_with), read_origin(checkpoint)
    if origin and origin.picked_on_scored_scenes:
        found.picked_on.update(suite_keys(origin.settings))
    if SCORED_SCENES in trained_with:
        return found
    if origin is None:
        found.trained_on.update(suites if trained_with.get("env.train_starts") == "benchmark" else ())
    elif earlier.had_benchmark_starts(origin) or leak(read_run(checkpoint.resolve().parents[1], "")) == _TRAINED:
        found.trained_on.update(suite_keys(origin.settings))
    return found


def record_for_export(checkpoint: Path, trained_with: dict[str, Any]) -> dict[str, Any]:
    """The export's `trained_with`, which also has to hold what only the run folder showed."""
    found = exposure_of(checkpoint, trained_with)
    return trained_with | (found.record() if any(found) else {})


def leak(run: Run) -> str | None:
    """Why its scored scenes were not new to the policy, or None if they were."""
    if (results := run.latest) is None:
        return None
    trained, picked = results.trained_on_scored_scenes, results.picked_on_scored_scenes
    if results.is_earlier:
        is_related = run.training and share_a_suite(run.training.settings, _env_of(results))
        training = run.training if run.command != "eval" or is_related else None
        trained = earlier.trained_on_scored_scenes(training, results)
        picked = bool(training and training.picked_on_scored_scenes)
    return _TRAINED if trained else _PICKED if picked else None


def validation_warnings(run: Run) -> list[str]:
    if run.best_step is None or not run.steps_validated_on_test:
        return []
    return ["It was validated on the scored scenes, so its best checkpoint was picked on them."]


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
