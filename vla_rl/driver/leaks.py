"""Whether a job's weights saw the scored scenes. Its checkpoints and its results both record that."""

import contextlib

from vla_rl.config.schema import Config
from vla_rl.driver.job import PolicyJob
from vla_rl.errors import InputError
from vla_rl.protocols.variants import scores_any, trained_variants
from vla_rl.reports.exposure import Exposure, exposure_of
from vla_rl.reports.members import suite_keys
from vla_rl.reports.results import Results
from vla_rl.storage.record import Record
from vla_rl.suite import Suite, training_count

_MAX_SCENES = 10_000  # training scenes per task that are compared with the scored ones


def exposure(job: PolicyJob, is_trained: bool = True) -> Exposure:
    """That of the job's checkpoint, and once it `is_trained`, that of this run."""
    config, members, found = job.config, job.suite.members, Exposure(set(), set())
    if not (is_trained and job.kind.from_scratch(config)):
        with_starts = {key for member in members if "train_starts" in member.saved_keys for key in _keys(member)}
        found = exposure_of(job.checkpoint.folder, job.checkpoint.trained_with(), with_starts)
    if is_trained and (job.kind.learns_from_rollouts or job.kind.uses_expert(config)):
        for member in members:
            own = job.suite.config_of(member, config)
            if member.trains_on_scored_scenes(own.eval.trials) or _shares_scenes(own, member):
                found.trained_on.update(_keys(member))
    with contextlib.suppress(InputError, OSError):  # the run may have had other settings before it was resumed
        if is_trained and (latest := job.folder.latest_checkpoint()):
            saved = Exposure.read(Record.read(latest).trained_with)
            found = Exposure(found.trained_on | saved.trained_on, found.picked_on | saved.picked_on)
    return found


def mark_leaks(results: Results, job: PolicyJob) -> None:
    config, suite, is_trained = job.config, job.suite, results.checkpoint.step > 0
    seen, tasks = exposure(job, is_trained), suite.select_tasks(config.eval.tasks)
    places = [suite.locate(task) for task in tasks]
    members = {member for member, _ in places}
    scored = {key for member in members if not member.scores_fresh_scenes for key in _keys(member)}
    for member, task in places:  # a shifted copy may start from the states of its original
        if (original := member.original(task)) and not member.scores_fresh_scenes:
            scored.add(original[0])
    variants = trained_variants(config, job.kind, suite, job.checkpoint, is_trained)
    results.trained_on_scored_scenes = _overlap(seen.trained_on, scored) or scores_any(variants, config, suite)
    results.picked_on_scored_scenes = any(_overlap(seen.picked_on, _keys(member)) for member in members)


def _keys(member: Suite) -> set[str]:
    return suite_keys({f"env.{key}": value for key, value in member.settings.model_dump(mode="json").items()})


def _overlap(a: set[str], b: set[str]) -> bool:
    """A key without a task stands for all the tasks of its suite."""
    return any(x == y or x.startswith(f"{y}/") or y.startswith(f"{x}/") for x in a for y in b)


def _shares_scenes(config: Config, suite: Suite) -> bool:
    """Whether a training scene resets the env as a scored one does."""
    pool = min(training_count(config, suite), _MAX_SCENES)
    trials = min(config.eval.trials, suite.scene_count("validation") or config.eval.trials)
    for task in set(suite.select_tasks(config.train.tasks)) & set(suite.select_tasks(config.eval.tasks)):
        if suite.original(task):  # `trained_variants` marks these, whatever their scenes
            continue
        with contextlib.suppress(LookupError):  # a user's list of scenes may end before the pool does
            scored = {repr(suite.scene("validation", task, trial)) for trial in range(trials)}
            if any(repr(suite.scene("train", task, trial)) in scored for trial in range(pool)):
                return True
    return False
