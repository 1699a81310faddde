"""How scored weights were trained, by which code and at what cost. Results record it, as they may leave the folder."""

import contextlib
from pathlib import Path

from vla_rl.config import plugins
from vla_rl.config.files import read_record
from vla_rl.config.schema import Config, ResolvedConfig
from vla_rl.config.shifts import SHIFT_KINDS
from vla_rl.driver.job import PolicyJob
from vla_rl.errors import InputError
from vla_rl.protocols.suite_code import suite_digest
from vla_rl.reports.results import Training
from vla_rl.reports.roles import schema_with
from vla_rl.reports.runs import read_origin, read_run
from vla_rl.runs import claim
from vla_rl.runs.cost import Cost, JobRecord
from vla_rl.runs.folder import RECORD
from vla_rl.runs.json_lines import Row
from vla_rl.storage.digests import digest_path
from vla_rl.suite import Suite
from vla_rl.utils.commit import installed_commit

TRAINED_SHIFTS = "trained_shifts"  # key in a checkpoint's `trained_with`, if there were any


def describe_job(config: ResolvedConfig) -> JobRecord:
    return JobRecord(commit=installed_commit(), device=config.device, ranks=config.ranks)


def describe_cost(job: PolicyJob, row: Row) -> Cost:
    """Up to the step of `row`, which is about to be logged. A resumed run may have logged that step before."""
    job.claim.note_time()
    earlier = [logged for logged in job.folder.metrics.rows if logged["step"] < row["step"]]
    return Cost.of([*earlier, row], job.claim.record.jobs)


def describe_training(job: PolicyJob, step: int) -> Training | None:
    """Of the job's own weights after `step`. At step 0, of its checkpoint, if that lies in a run folder."""
    if step == 0:
        return read_origin(job.checkpoint.folder)
    try:
        run = read_run(job.folder.path, "", has_ended=True)
    except InputError:  # the folder is gone, which writing the results will report
        return None
    if (training := run.recorded_training()) is None:
        return None
    schema, command = schema_with(type(job.config.env)), training.command
    kept = {*training.digests, *schema.method_of(command, run.settings)}
    training.settings = {key: v for key, v in training.settings.items() if key in kept or key.startswith("protocol.")}
    training.digests |= _plugin_digests(job.config, job.suite)
    training.step = None if step == run.settings.get(f"{command}.steps") else step
    return training


def shifts_in_training(job: PolicyJob, is_trained: bool = True) -> list[str]:
    """The kinds that the job's checkpoint had seen, and once it `is_trained`, those of this run."""
    config, lists = job.config, []
    if not (is_trained and job.kind.from_scratch(config)):
        lists.append(job.checkpoint.trained_with().get(TRAINED_SHIFTS))
    if is_trained and job.kind.learns_from_demos and config.demos.path:
        lists += [_collected_under(Path(str(part.path))) for part in config.demos.parts()]
    elif is_trained:
        lists.append(config.shifts.train)
        lists += [change["before"] for change in job.claim.record.changes if change["key"] == "shifts.train"]
    return [kind for kind in SHIFT_KINDS if any(isinstance(kinds, list) and kind in kinds for kinds in lists)]


def trained_task_names(config: Config, suite: Suite) -> list[str]:
    """A shifted copy is named with its suite, since its original may have the same name."""
    tasks = suite.select_tasks(config.train.tasks)
    return [suite.qualified_name(task) if suite.original(task) else suite.tasks[task] for task in tasks]


def _collected_under(data_set: Path) -> object:
    """The shifts.train of the `collect` that wrote it, if one did."""
    with contextlib.suppress(InputError, OSError):
        return read_record(data_set / RECORD, claim.RunRecord, claim.FORMAT_VERSION).settings.get("shifts.train")
    return None


def _plugin_digests(config: Config, suite: Suite) -> dict[str, str]:
    found = {"env.suite": source} if (source := suite_digest(suite)) else {}
    for key, name in (("model.kind", config.model.kind), ("model.platform", config.model.platform)):
        if name and (plugins.in_file(name) or plugins.is_yaml(name)):
            file, _, attribute = name.rpartition(":") if plugins.in_file(name) else (name, "", "")
            found[key] = digest_path(Path(file)) + attribute
    return found
