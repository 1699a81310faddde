"""Checks of what a recipe needs. They download nothing, and take the recipe as dotted keys."""

from typing import Any

from vla_rl.config.recipe import changed, config_from, resolve
from vla_rl.config.schema import Config, ResolvedConfig
from vla_rl.demonstrations.joined import join_statistics
from vla_rl.demonstrations.statistics import compute_in_subprocess
from vla_rl.errors import InputError, MachineError
from vla_rl.jobs import SFT, TRAIN, JobKind
from vla_rl.machine.hardware import Hardware
from vla_rl.machine.host import Machine
from vla_rl.preflight import resources
from vla_rl.preflight.checks import open_checked_suite
from vla_rl.preflight.choosing import open_policy_and_demos, open_policy_before_sft, platform_for_sft
from vla_rl.preflight.defaults import device_defaults
from vla_rl.preflight.fitting import MemoryBudget, fit_envs
from vla_rl.preflight.memory import MemoryEstimator
from vla_rl.preflight.plan import resolve_for
from vla_rl.protocols import simulator
from vla_rl.runs.loggers import check_backends
from vla_rl.suite import open_suite
from vla_rl.utils.checks import Finding

Settings = dict[str, Any]


def kind_of(config: Config) -> JobKind:
    """The job whose needs are checked. Demonstrations are for `sft`, unless a curriculum reads them."""
    return SFT if config.demos.path and config.curriculum.source != "demos" else TRAIN


def check_settings(settings: Settings) -> Finding:
    config = config_from(settings)
    suite = open_checked_suite(config, kind_of(config))
    check_backends(config.log)
    suite.fit_trials(config.eval.trials)
    if config.ray.address:
        return Finding(
            "warning",
            f"The cluster at ray.address={config.ray.address} was not contacted; this machine is checked instead.",
            "Run the doctor on its nodes too.",
        )
    config, _ = plan_here(config)
    return Finding("ok", f"ranks={config.ranks} device={config.device} envs_per_rank={config.rollout.envs_per_rank}")


def check_simulator(settings: Settings) -> Finding:
    """Its versions and its assets."""
    config = config_from(settings)
    suite = open_suite(config.env)
    found = [f"env.{key}={value}" for key, value in simulator.prepare(config, download=False).items()]
    config = changed(config, device_defaults(config, suite, Hardware.of_this_machine().device(config)))
    versions, warnings = simulator.describe(changed(config, {"eval.trials": suite.fit_trials(config.eval.trials)}))
    found = [*map(" ".join, versions.items()), *found]
    if warnings:
        return Finding("warning", "\n".join(warnings), "This matters only for comparing scores.")
    return Finding("ok", ", ".join(found) or "The suite names no packages or assets.")


def check_checkpoint(settings: Settings) -> Finding:
    config = config_from(settings)
    checkpoint = open_policy_before_sft(config, open_suite(config.env), download=False)
    for part in (checkpoint, checkpoint.base):
        if missing := [name for name in part.weight_files() if not (part.folder / name).is_file()]:
            raise MachineError(f"{part.settings.path} lacks {', '.join(missing)}.")
    checkpoint.base.fetch_weights()  # all are here, so this only checks them
    return Finding("ok", f"{checkpoint.settings.path} fits, and its weights can be read.")


def check_demonstrations(settings: Settings) -> Finding:
    """They are read as `sft` would read them, for the checkpoint if that is here."""
    config = config_from(settings)
    suite = open_suite(config.env)
    try:
        open_policy_before_sft(config, suite, download=False)
    except InputError:  # its own check reports it
        parts = (config.model_copy(update={"demos": part}) for part in config.demos.parts())
        dataset, *others = (compute_in_subprocess(part, platform_for_sft(config, suite)) for part in parts)
        dataset = join_statistics([dataset, *others]) if others else dataset
    else:
        _, dataset = open_policy_and_demos(config, suite, download=False)
    if dataset.warnings:
        return Finding("warning", "\n".join([dataset.sizes(), *dataset.warnings]), "See docs/sft.md.")
    return Finding("ok", dataset.sizes())


def check_resource(name: str, settings: Settings | None) -> Finding:
    """For the recipe's job, or else for the smallest job."""
    try:
        needs = plan_here(config_from(settings))[1] if settings else resources.Requirements()
    except InputError:  # other checks report it
        needs = resources.Requirements()
    return resources.CHECKS[name](Machine.read(), needs)


def count_cores() -> Finding:
    count, source = Machine.read().cores
    return Finding("ok", f"{count}, by {source}.")


def plan_here(config: Config) -> tuple[ResolvedConfig, resources.Requirements]:
    """The recipe's job as it would run on this machine, and what it needs."""
    hardware, suite = Hardware.of_this_machine(), open_suite(config.env)
    sized = resolve_for(config, hardware, suite, {})
    try:
        checkpoint = open_policy_before_sft(config, suite, download=False)
    except InputError:  # its own check reports it
        return sized, resources.Requirements()
    sized = resolve(sized, {"model.lora_rank": checkpoint.settings.lora_rank})
    estimator = MemoryEstimator(kind_of(config), suite, checkpoint)
    if hardware.machine and config.rollout.envs_per_rank is None:
        sized = fit_envs(sized, MemoryBudget.free_on(hardware.machine, sized, estimator).fits)
    return sized, resources.Requirements.of(sized, estimator)
