"""How scored weights were trained. A result records it, so that it is known without the run's folder."""

from pathlib import Path
from typing import Any

from vla_rl import plugins
from vla_rl.config.schema import Config
from vla_rl.digests import digest_path
from vla_rl.reading.results import Training
from vla_rl.reading.roles import schema_with
from vla_rl.reading.runs import read_origin, read_run
from vla_rl.runtime.job import Job
from vla_rl.runtime.suite_code import source_digest
from vla_rl.suite import Suite, training_count

_MOST_SCENES = 10_000  # of a task's training pool, in the search for a scored one


def describe_training(job: Job, step: int) -> dict[str, Any] | None:
    """Of the job's own weights after `step`. At step 0, of its checkpoint, if that lies in a run folder."""
    origin = read_origin(job.checkpoint.folder)
    if step == 0:
        return origin.model_dump() if origin else None
    config, suite = job.config, job.suite
    run = read_run(job.folder.path, "")
    if (training := run.recorded_training()) is None:
        return None
    schema, command = schema_with(type(config.env)), training.command
    uses_scenes = command == "train" or config.demos.path is None
    return Training(
        command=command,
        settings={
            key: value
            for key, value in training.settings.items()
            if key in training.digests
            or key.startswith("protocol.")
            or schema.affects_method(key, command, run.settings)
        },
        digests=training.digests | _plugin_digests(config, suite),
        changes=training.changes,
        step=None if step == run.settings.get(f"{command}.steps") else step,
        on_scored_scenes=bool(
            origin and origin.on_scored_scenes and origin.settings.get("env.suite") == config.env.suite
        )
        or (uses_scenes and trains_on_scored_scenes(config, suite)),
    ).model_dump()


def trains_on_scored_scenes(config: Config, suite: Suite) -> bool:
    """Whether a training scene resets the env exactly as a scored one does."""
    pool = min(training_count(config, suite), _MOST_SCENES)
    trials = min(config.eval.trials, suite.scene_count("validation") or config.eval.trials)
    for task in set(suite.select_tasks(config.train.tasks)) & set(suite.select_tasks(config.eval.tasks)):
        scored = {repr(suite.scene("validation", task, trial)) for trial in range(trials)}
        if any(repr(suite.scene("train", task, trial)) in scored for trial in range(pool)):
            return True
    return False


def _plugin_digests(config: Config, suite: Suite) -> dict[str, str]:
    found = {"env.suite": source} if (source := source_digest(type(suite))) else {}
    for key, name in (("model.kind", config.model.kind), ("model.platform", config.model.platform)):
        if name and (plugins.in_file(name) or plugins.is_yaml(name)):
            file, _, attribute = name.rpartition(":") if plugins.in_file(name) else (name, "", "")
            found[key] = digest_path(Path(file)) + attribute
    return found
