"""A job's plan, and the record that identifies its run. Both depend on the run that the job continues, if any."""

import functools
import hashlib
from dataclasses import replace
from pathlib import Path

from vla_rl.config.recipe import dotted, given_keys, resolve, with_given
from vla_rl.config.schema import Config
from vla_rl.errors import InputError
from vla_rl.jobs import JobKind
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.curriculum import describe_curriculum
from vla_rl.preflight.expert_statistics import with_expert_statistics
from vla_rl.preflight.plan import Plan, plan_job
from vla_rl.runs.changes import CONFIG_FILES, describe_config_files, describe_run
from vla_rl.runs.claim import RunRecord, same_command
from vla_rl.runs.continuing import EarlierRun
from vla_rl.suite import open_suite
from vla_rl.utils import console
from vla_rl.utils.text import spell


def plan_run(config: Config, kind: JobKind, hardware: Hardware, command: str) -> tuple[Plan, RunRecord]:
    """If the command continues a run, the plan has the defaults that this run began with."""
    as_given = functools.cache(functools.partial(_plan, config, kind, hardware, command))

    def plan_for(earlier: EarlierRun) -> tuple[Plan, RunRecord]:
        original = with_given(config, earlier.inherited)
        try:
            return _plan(original, kind, hardware, command) if earlier.inherited else as_given()
        except InputError:
            if not (latest := earlier.own_weights()):
                raise
            return _plan_from_latest(original, kind, hardware, earlier, latest)

    for earlier in EarlierRun.find(config, kind.name):
        try:
            plan, record = plan_for(earlier)
        except InputError:
            if config.output_dir:
                raise
            continue
        if config.output_dir or same_command(earlier.record, record, plan.config):
            _say_what_is_kept(config, earlier)
            return plan, record.model_copy(update={"inherited": earlier.former_defaults})
    return as_given()


def as_continued(config: Config, kind: JobKind) -> Config:
    """For a dry run: with the defaults that the run in output_dir keeps."""
    for earlier in EarlierRun.find(config, kind.name) if config.output_dir else ():
        return with_given(config, earlier.inherited)
    return config


def _say_what_is_kept(config: Config, earlier: EarlierRun) -> None:
    now = dotted(config)
    if kept := [
        f"{key}={spell(value)}" for key, value in earlier.inherited.items() if now.get(key) not in (None, value)
    ]:
        console.say(f"An earlier release began this run, and it keeps that release's {' '.join(kept)}")


def _plan(config: Config, kind: JobKind, hardware: Hardware, command: str) -> tuple[Plan, RunRecord]:
    plan = plan_job(config, kind, hardware)
    if plan.checkpoint and plan.checkpoint.is_new and kind.uses_expert(config):
        plan = replace(plan, checkpoint=with_expert_statistics(plan.checkpoint, plan.config))
    if checkpoint := plan.checkpoint:
        console.say(checkpoint.describe())
        checkpoint.fetch_weights()
    else:
        console.say(f"Model: none. The suite's scripted expert acts, on the platform {plan.platform.name}")
    settings = describe_run(plan.config, open_suite(plan.config.env))
    settings |= describe_config_files(checkpoint) if checkpoint else {}
    settings |= describe_curriculum(plan.config, kind)
    sha256 = checkpoint.sha256() if checkpoint else hashlib.sha256().hexdigest()
    settings["demos.content"] = plan.dataset and plan.dataset.sha256[:12]
    return plan, RunRecord(command=command, start_sha256=sha256, settings=settings, inherited={})


def _plan_from_latest(
    config: Config, kind: JobKind, hardware: Hardware, earlier: EarlierRun, latest: Path
) -> tuple[Plan, RunRecord]:
    """The starting checkpoint cannot be opened, and a full fine-tune needs only its own. The record still names it."""
    found, given = earlier.record, given_keys(config)
    own = {"model.path": str(latest), "model.adapt": False, "model.fallback_path": None, "model.base_path": None}
    plan, record = _plan(with_given(config, own | {"output_dir": earlier.folder.path}), kind, hardware, found.command)
    # Planning derived these from the checkpoint, and the run's latest one would give other values for some.
    derived = {key for key in dotted(plan.config) if key.startswith("model.") or key == "sft.statistics"} - given
    original = {key: found.settings[key] for key in own.keys() | derived if key in found.settings}
    settings = record.settings | original | {CONFIG_FILES: found.settings.get(CONFIG_FILES)}
    record = record.model_copy(update={"start_sha256": found.start_sha256, "settings": settings})
    return replace(plan, config=resolve(plan.config, original)), record
