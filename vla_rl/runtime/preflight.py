"""Fills in a config's defaults, and checks all that can be checked without starting a worker."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vla_rl.checkpoint import Checkpoint, check_kind, open_checkpoint
from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config
from vla_rl.errors import InputError, MachineError
from vla_rl.platforms import RobotPlatform, default_platform, find_platform
from vla_rl.runtime.hardware import Hardware
from vla_rl.suite import Suite, open_suite
from vla_rl.tracking.loggers import check_backends
from vla_rl.tracking.run_folder import RunFolder

Purpose = Literal["train", "eval", "sft"]


@dataclass(frozen=True)
class Plan:
    config: Config  # with every default filled in
    checkpoint: Checkpoint | None  # absent only in a dry run


def plan_job(config: Config, purpose: Purpose, hardware: Hardware, warn: Callable[[str], None] | None = None) -> Plan:
    """With `warn` this is a dry run: nothing is downloaded, and what this machine lacks is only warned of."""

    @contextlib.contextmanager
    def on_this_machine() -> Iterator[None]:
        try:
            yield
        except MachineError as error:
            if warn is None:
                raise
            warn(str(error))

    def fill(section: str, values: dict[str, Any]) -> Config:
        return config_from(dotted(config) | {section + key: value for key, value in values.items()})

    suite = checkpoint = None
    check_kind(config.model.kind)
    with on_this_machine():
        check_backends(config.log)
    with on_this_machine():
        RunFolder.choose(config)
    with on_this_machine():
        suite = open_suite(config.env)
        _check_against_suite(config, suite, purpose)
        config = fill("eval.", {"trials": suite.fit_trials(config.eval.trials)})
    with on_this_machine():
        machine = hardware.plan(config, suite.envs_per_actor if suite else 1)
        if suite and not warn:  # a dry run's config is a recipe, perhaps for another machine
            defaults = suite.defaults(machine["device"])
            config = fill("", machine | {f"env.{k}": v for k, v in defaults.items() if getattr(config.env, k) is None})
    if suite is None:
        return Plan(config, None)

    config = fill("env.", {"max_steps": suite.max_steps})
    with on_this_machine():
        checkpoint = open_policy_for(config, suite, download=warn is None)
        config = fill("model.", dict(checkpoint.settings))
    with on_this_machine():
        config = fill("env.", open_suite(config.env).prepare(config, download=warn is None))
    return Plan(config, checkpoint)


def find_warnings(config: Config, suite: Suite, checkpoint: Checkpoint) -> list[str]:
    """Settings that are allowed, and more often a mistake than not."""
    now, ours, theirs = dotted(config), dict(checkpoint.platform), dict(suite.platform)
    return [
        *suite.warnings(config.eval.trials),
        *(
            f"The checkpoint was trained with {key}={value}, and this run has {now[key]}."
            for key, value in checkpoint.trained_with().items()
            if now.get(key, value) != value
        ),
        *(
            f"The platform {ours['name']!r} has {key}={ours[key]}, and the suite's own has {theirs[key]}."
            for key in ours
            if key.startswith("gripper_") and ours[key] != theirs[key]
        ),
    ]


def choose_platform(config: Config, suite: Suite) -> RobotPlatform:
    """The platform of a checkpoint that saved none."""
    named = config.model.platform
    platform = find_platform(named) if named else default_platform() or suite.platform
    if reason := platform.misfit(suite.platform):
        source, fix = ("model.platform", "Leave it out") if named else ("ROBOT_PLATFORM", "Unset it")
        raise InputError(
            f"{source} names {platform.name!r}, which does not fit this robot ({config.env.suite}): {reason}. "
            f"{fix}, to use {suite.platform.name!r}."
        )
    return platform


def open_policy_for(config: Config, suite: Suite, download: bool = True) -> Checkpoint:
    choose_platform(config, suite)
    path = config.model.path or suite.default_checkpoint
    if path is None:
        raise MachineError(f"{config.env.suite} has no default checkpoint. Set model.path to a folder or a Hub id.")
    return open_checkpoint(config.model.model_copy(update={"path": str(path)}), suite.platform, download)


def _check_against_suite(config: Config, suite: Suite, purpose: Purpose) -> None:
    choose_platform(config, suite)
    for key, tasks in (("train.tasks", config.train.tasks), ("eval.tasks", config.eval.tasks)):
        try:
            suite.select_tasks(tasks)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    if purpose == "sft" and not suite.has_expert:
        raise InputError(f"`vla-rl sft` learns from a scripted expert, and {config.env.suite} has none. tabletop does.")
