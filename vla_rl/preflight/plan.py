"""Fills in a config's defaults, and checks all that can be checked without starting a worker."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vla_rl.algorithms.scoring import try_custom_functions
from vla_rl.checkpoint import Checkpoint
from vla_rl.checkpoints.resolving import check_kind
from vla_rl.config.files import read_json
from vla_rl.config.recipe import changed, dotted, lora_rates
from vla_rl.config.schema import Config
from vla_rl.demonstrations.statistics import DatasetStatistics
from vla_rl.errors import InputError, MachineError, require_extra
from vla_rl.machine.cuda_check import require_cuda
from vla_rl.machine.gpus import count_gpus, read_cards
from vla_rl.machine.hardware import ENOUGH_ACTORS, Hardware
from vla_rl.preflight import resources
from vla_rl.preflight.choosing import choose_platform, open_policy_and_demos, open_policy_for
from vla_rl.preflight.expert import ScriptedExpert
from vla_rl.preflight.fitting import Room, fit_envs
from vla_rl.preflight.memory import LEARNING, Purpose, actors_per_rank, simulates
from vla_rl.protocols import simulator
from vla_rl.protocols.naming import choose_protocol, keys_left_to_checkpoint, known_robot, name_protocol
from vla_rl.runs.folder import RECORD, RunFolder
from vla_rl.runs.loggers import check_backends
from vla_rl.storage.manifest import read_manifest
from vla_rl.storage.record import RECORD as CHECKPOINT_RECORD
from vla_rl.suite import GPU_UUID_VARIABLE, TRAINED_TASKS, Suite, held_out_count, open_suite
from vla_rl.utils.checks import Finding


@dataclass(frozen=True)
class Plan:
    config: Config  # with every default filled in
    checkpoint: Checkpoint | None  # absent only in a dry run
    host_memory: int = 0  # bytes over all nodes, roughly; 0 in a dry run that lacks the checkpoint or the devices
    notices: list[str] = field(default_factory=list)  # warnings about this machine, which do not belong in results
    dataset: DatasetStatistics | None = None  # of demos.path, for `sft`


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
        return changed(config, {section + key: value for key, value in values.items()})

    suite = checkpoint = machine = prepared = dataset = None
    as_given = config
    check_kind(config.model.kind)
    with on_this_machine():
        check_backends(config.log)
    with on_this_machine():
        folder = RunFolder.choose(config)
        if purpose == "collect":
            check_data_folder(folder, config.collect.video)
    with on_this_machine():
        suite = open_suite(config.env)
        check_against_suite(config, suite, purpose)
    with on_this_machine():
        machine = hardware.plan(config, suite.envs_per_actor if suite else 1)
        if machine["device"] == "cuda":
            require_cuda(machine["ranks"])
    if suite is None:
        return Plan(config, None)

    with on_this_machine():
        if purpose == "sft" and config.demos.path:
            checkpoint, dataset = open_policy_and_demos(config, suite, download=warn is None)
        elif purpose == "collect" and config.collect.source == "expert":
            checkpoint = ScriptedExpert(config.model, choose_platform(config, suite))
        else:
            from_scratch = purpose == "sft" and config.sft.from_scratch
            checkpoint = open_policy_for(config, suite, download=warn is None, from_scratch=from_scratch)
        config = fill("model.", dict(checkpoint.settings))
        check_adapter(config, purpose, checkpoint)
    if config.model.lora_rank:  # perhaps only because the checkpoint is an adapter
        config = fill("", lora_rates(as_given))
    config = fill("", _choose_env(as_given, purpose, suite, checkpoint, dataset))
    if purpose == "eval" and checkpoint and config.train.tasks is None:
        trained = checkpoint.trained_with().get(TRAINED_TASKS)
        if isinstance(trained, list) and trained and all(task in suite.tasks for task in trained):
            config = fill("train.", {"tasks": trained})
    with on_this_machine():
        config = fill("eval.", {"trials": open_suite(config.env).fit_trials(config.eval.trials)})
    if simulates(config, purpose):
        with on_this_machine():
            prepared = simulator.prepare(config, download=warn is None)
            config = fill("env.", prepared)
    check_memory_options(fill("", machine or {}), purpose)
    if checkpoint is None:
        return Plan(_left_unset(config, keys_left_to_checkpoint(as_given, suite)), None)
    if machine is None:
        return Plan(config, checkpoint)

    job, notices = fill("", machine | device_defaults(config, suite, machine["device"])), []
    suite = open_suite(job.env)
    room = hardware.machine and Room.of(hardware.machine, job, purpose, suite, checkpoint)
    if room and config.rollout.envs_per_rank is None:
        by_cores = job.rollout.envs_per_rank
        job = fit_envs(job, room.holds)
        if job.rollout.envs_per_rank != by_cores and actors_per_rank(job) < ENOUGH_ACTORS:
            notices.append(
                f"Free memory allows rollout.envs_per_rank={job.rollout.envs_per_rank}, where the cores would allow "
                f"{by_cores}. Ask for more memory, or set the key."
            )
    needs = resources.Needs.of(job, purpose, suite, checkpoint)
    if hardware.machine and room:
        with on_this_machine():
            notices += room.check(job, purpose)
        with on_this_machine():
            notices += _notices([check(hardware.machine, needs) for check in resources.HOST_CHECKS.values()])
            notices += _notices([resources.check_cards(job.ranks)] if job.device == "cuda" else [])
            notices += check_graphics(suite, job.device, actors_per_rank(job)) if prepared is not None else []
    elif job.device == "cuda" and job.ray.env_nodes != "cpu" and prepared is not None and count_gpus():
        notices += check_graphics(suite, job.device, actors_per_rank(job))  # this node stands in for the others
    if warn is None and prepared is not None:
        job = changed(job, {f"env.{key}": value for key, value in suite.prepare_scenes(job, purpose).items()})
    # A dry run's config is a recipe, perhaps for another machine.
    return Plan(config if warn else job, checkpoint, needs.memory, notices, dataset)


def _choose_env(
    config: Config, purpose: Purpose, suite: Suite, checkpoint: Checkpoint | None, dataset: DatasetStatistics | None
) -> dict[str, Any]:
    """The protocol's keys. A robot that nothing states is asked for, or stays unset if no simulator needs it."""
    demos_robot = dataset.robot if dataset else None
    chosen = choose_protocol(config, suite, checkpoint, demos_robot)
    if checkpoint is None or known_robot(config, suite, checkpoint, demos_robot):
        return chosen
    if not simulates(config, purpose):
        return {key: value for key, value in chosen.items() if key not in suite.robot_keys}
    if not config.eval.protocol and _is_foreign(checkpoint, has_demos=dataset is not None):
        suite.check_foreign_policy()
    return chosen


def _is_foreign(checkpoint: Checkpoint, has_demos: bool) -> bool:
    """Whether it may have learnt a robot that its record does not name. The first release had only the stock one."""
    if isinstance(checkpoint, ScriptedExpert):
        return False
    record = checkpoint.folder / CHECKPOINT_RECORD
    if not record.exists():
        return True
    return has_demos if checkpoint.settings.adapt else "trained_with" in read_json(record)


def _left_unset(config: Config, keys: set[str]) -> Config:
    """Only for printing: these keys are null, even where that is not their default."""
    sections = {}
    for section in {key.partition(".")[0] for key in keys}:
        names = [key.removeprefix(f"{section}.") for key in keys if key.startswith(f"{section}.")]
        sections[section] = getattr(config, section).model_copy(update=dict.fromkeys(names))
    return config.model_copy(update=sections)


def check_data_folder(folder: RunFolder, video: bool) -> None:
    require_extra("pyarrow", "data")
    if video:
        require_extra("av", "data")
    if not (folder.path / RECORD).exists() and any((folder.path / name).exists() for name in ("meta", "data")):
        raise MachineError(f"output_dir={folder.path} already holds a data set. Choose a new output_dir.")


def machine_settings(config: Config, hardware: Hardware, suite: Suite) -> dict[str, Any]:
    """The keys left to the machine, with as many envs as its cores allow."""
    machine = hardware.plan(config, suite.envs_per_actor)
    return machine | device_defaults(config, suite, machine["device"])


def device_defaults(config: Config, suite: Suite, device: str) -> dict[str, Any]:
    return {f"env.{key}": value for key, value in suite.defaults(device).items() if getattr(config.env, key) is None}


def check_memory_options(config: Config, purpose: Purpose) -> None:
    group = config.memory.shard_group
    if purpose in LEARNING and group and config.ranks and config.ranks % group:
        raise InputError(
            f"memory.shard_group={group} does not divide ranks={config.ranks}. Change it, or leave it out."
        )
    if purpose == "sft" and config.sft.from_scratch and config.model.lora_rank:
        raise InputError(
            "LoRA needs trained weights under it. Set sft.from_scratch=false, or leave model.lora_rank out."
        )


def check_adapter(config: Config, purpose: Purpose, checkpoint: Checkpoint) -> None:
    if purpose not in LEARNING or not config.model.lora_rank:
        return
    export = f"Run `vla-rl export {checkpoint.folder} DEST`, and start from DEST."
    if checkpoint.base is checkpoint:
        if (manifest := read_manifest(checkpoint.folder)) and not manifest.scheduled:
            raise InputError(
                f"An adapter needs its base for good, and {checkpoint.folder} goes when its run continues. {export}"
            )
    elif purpose == "train" and config.algorithm.kl_coef:
        raise InputError(
            "With LoRA, the reference of algorithm.kl_coef is the model without its adapter, which here would be the "
            f"one from before {checkpoint.folder} was trained. {export}"
        )


def check_graphics(suite: Suite, device: str, actors: int = 1) -> list[str]:
    """Renders as the env actors of the first rank would. Raises if they cannot, and returns any warning."""
    together = suite.renderers_check(device, actors, thorough=False) if device == "cuda" else None
    check = together or suite.graphics_check(device, thorough=False)
    if check is None:
        return []
    card = "".join(card.uuid for card in read_cards(1)) if device == "cuda" else ""
    environment = {**check.environment, GPU_UUID_VARIABLE: card}
    return _notices([replace(check, environment=environment, python=suite.settings.python).run()])


def _notices(findings: list[Finding]) -> list[str]:
    if failures := [str(finding) for finding in findings if finding.status == "failed"]:
        raise MachineError("\n".join(failures))
    return [str(finding) for finding in findings if finding.status == "warning"]


def find_versions_and_warnings(
    config: Config, purpose: Purpose, suite: Suite, checkpoint: Checkpoint
) -> tuple[dict[str, str], list[str]]:
    """The simulator's versions, and settings that are allowed but more often a mistake than not."""
    if not simulates(config, purpose):
        return {}, []
    versions, warnings = simulator.describe(config)
    if (protocol := name_protocol(config, suite)).departures:
        warnings = [*warnings, protocol.warning]
    if purpose == "train" and config.eval.held_out and config.eval.every and not held_out_count(config, suite):
        warnings = [*warnings, "The training pool is too small to hold scenes out, so there are no validations."]
    if purpose == "train" and config.rollout.noise_correlation and not checkpoint.correlates_noise:
        warnings = [*warnings, f"rollout.noise_correlation has no effect on models of kind {config.model.kind!r}."]
    horizon = suite.protocols().get(checkpoint.protocol or "", {}).get("env.max_steps")
    if horizon not in (None, suite.max_steps):
        cause = f"those of this checkpoint have env.max_steps={horizon}, and this run has {suite.max_steps}"
        warnings = [*warnings, f"Not comparable with published scores: {cause}."]
    now, ours, theirs = dotted(config), dict(checkpoint.platform), dict(suite.platform)
    return versions, [
        *warnings,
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


def check_against_suite(config: Config, suite: Suite, purpose: Purpose) -> None:
    for key, tasks in (("train.tasks", config.train.tasks), ("eval.tasks", config.eval.tasks)):
        try:
            suite.select_tasks(tasks)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    scripted, lacking = suite.expert_tasks, None
    if not set(suite.select_tasks(config.train.tasks)) <= set(scripted):
        has = f"one only for train.tasks={list(scripted)}".replace(", ", ",") if scripted else "none"
        lacking = f"a scripted expert, and {config.env.suite} has {has}"
    if purpose == "sft" and config.demos.path is None and lacking:
        raise InputError(f"Name the demonstrations as demos.path. Without them `vla-rl sft` needs {lacking}.")
    if purpose == "collect" and config.collect.source == "expert" and lacking:
        raise InputError(f"collect.source=expert needs {lacking}. Set collect.source=policy.")
    if purpose == "train":
        try_custom_functions(config, suite)
