"""`vla-rl plan`: a job's memory, disk space and time, on this machine or on one that is described."""

import math
from dataclasses import dataclass

from vla_rl.config.recipe import changed, check_ppo_suits
from vla_rl.config.schema import Config, ResolvedConfig
from vla_rl.demonstrations import formats
from vla_rl.errors import InputError, RunError
from vla_rl.jobs import KINDS, JobKind
from vla_rl.machine.gpus import read_gpus
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.checks import check_memory_options
from vla_rl.preflight.choosing import config_for_sft, open_policy_before_sft, open_policy_for
from vla_rl.preflight.duration import KEPT_GROUPS, MEAN_LENGTH, flops_by_phase, spell_duration, typical_gpu
from vla_rl.preflight.fitting import MemoryBudget, choose_sharding, fit_envs, settings_that_fit, with_changes
from vla_rl.preflight.memory import MemoryEstimator
from vla_rl.preflight.plan import resolve_for
from vla_rl.preflight.tensors import Parts, Tensors, total
from vla_rl.protocols.naming import choose_protocol
from vla_rl.real_robot import NAME as REAL_ROBOT
from vla_rl.runs.retention import count_saves
from vla_rl.suite import open_suite
from vla_rl.utils import console
from vla_rl.utils.limits import GIB
from vla_rl.utils.text import spell_settings

_CORES_PER_GPU = 8


@dataclass(frozen=True)
class Target:
    """The hardware to plan for, as far as the user gave it. Memory is in GiB."""

    gpus: int | None = None  # None for this machine's
    gpu_memory: float | None = None
    gpus_per_host: int = 8
    host_memory: float | None = None
    tflops: float | None = None  # sustained, per GPU


def show_estimates(config: Config, command: str | None, target: Target) -> None:
    """Raises `RunError` if the job does not fit, with the settings that would make it fit."""
    (config, kind), hardware = _choose_job(config, command), Hardware.of_this_machine()
    given = config
    if (gpus := target.gpus) is not None:
        hardware = Hardware(_CORES_PER_GPU * (gpus or config.ranks or 1), gpus)
        config = changed(config, ({"device": "cuda", "ranks": gpus} if gpus else {"device": "cpu"}))
    suite = open_suite(config.env)
    checkpoint = (open_policy_before_sft if kind.learns_from_demos else open_policy_for)(config, suite)
    if kind.learns_from_rollouts:
        check_ppo_suits(given, checkpoint.settings.kind)
    model = {f"model.{key}": value for key, value in checkpoint.settings}
    protocol = choose_protocol(config, suite, checkpoint)
    job = resolve_for(config, hardware, suite, model | protocol)
    suite = open_suite(job.env)
    check_memory_options(job, kind)
    if job.device == "cpu" and target.gpu_memory:
        raise InputError("--gpu-memory is given, but the job would run on the CPU. Add --gpus N.")
    here = min((gpu.free for gpu in read_gpus(job.ranks)), default=None) if gpus is None else None
    gpu_memory = target.gpu_memory * GIB if target.gpu_memory else here
    host = target.host_memory and target.host_memory * GIB
    ranks_per_host = min(job.ranks, target.gpus_per_host)
    group_unit = math.gcd(job.ranks, ranks_per_host)  # as for hosts with unequal numbers of ranks
    estimator = MemoryEstimator(kind, suite, checkpoint, ranks_per_host)
    fits = MemoryBudget(estimator, host, gpu_memory or None).fits

    asked = job
    if config.rollout.envs_per_rank is None and fits(fewer := fit_envs(job, fits)):
        job = fewer  # as the job itself would
    sharding = choose_sharding(job, group_unit, fits) if kind.learns else {}
    job = with_changes(job, sharding)
    needs = estimator.estimate(job)
    console.say(checkpoint.describe())
    trained = "" if not kind.learns else f", of which {needs.tensors.trained:,} are trained"
    console.say(
        f"  {needs.tensors.parameters:,} parameters{trained}\nJob: {kind.name} ranks={job.ranks} device={job.device} "
        f"precision={job.precision} rollout.envs_per_rank={job.rollout.envs_per_rank} "
        f"train.micro_batch_chunks={job.train.micro_batch_chunks or 'auto (counted as 1)'} "
        f"{spell_settings(sharding)}".rstrip()
    )
    if (sizes := checkpoint.sizes(4)) is None:
        console.warn("This model does not give its sizes, so its activations and any adapter are left out.")
    if needs.gpu:
        console.say(_table("GiB on each GPU", needs.gpu))
    console.say(_table(f"GiB on a host with {ranks_per_host} of the ranks", needs.host))
    if needs.spilled:
        console.say(f"Up to {needs.spilled / GIB:.1f} GiB more of episodes go to that host's $TMPDIR.")
    cached = 0.0
    if wanted := estimator.cache_bytes(job):
        cached = min(estimator.cache_budget(job, host or math.inf) / wanted, 1)
        console.say(_caches(job, ranks_per_host * wanted, cached, host))
    if kind.learns:
        console.say(_disk(job, kind, needs.tensors))
    if sizes and sizes.flops and (target.tflops or (gpu_memory and job.device == "cuda")):
        flops = flops_by_phase(job, kind, suite, checkpoint, sizes, cached)
        console.say(_time(job, kind, flops, target.tflops, gpu_memory or 0))

    limits = [("each GPU", needs.gpu_peak, gpu_memory), ("a host", needs.host_peak, host)]
    verdict = ", and ".join(
        f"{need / GIB:.1f} of {has / GIB:.1f} GiB on {at}" for at, need, has in limits if need and has
    )
    if fits(job):
        return console.say(f"\nIt fits: {verdict}." if verdict else "\nGive --gpu-memory or --host-memory to check it.")
    changes = settings_that_fit(asked, kind, fits)
    fix = f"It fits with: {spell_settings(changes)}" if changes else "No setting makes it fit. Use more or larger GPUs."
    raise RunError(f"It does not fit: {verdict}.\n{fix}")


def _choose_job(config: Config, asked: str | None) -> tuple[Config, JobKind]:
    for_sft = config_for_sft(config) if asked in (None, "sft") else config
    kind = KINDS[asked or ("sft" if for_sft.env.suite == REAL_ROBOT else "train")]
    if config.demos.path and not (kind.learns_from_demos or config.curriculum.source == "demos"):
        console.warn(f"This plans {kind.name}, which does not read demos.path. For fine-tuning, add --job sft.")
    elif config.demos.path:
        try:
            for part in config.demos.parts():
                formats.check(part)
        except InputError as error:  # a plan may be for another machine
            console.warn(str(error))
    return for_sft, kind


def _caches(job: Config, wanted: int, cached: float, host: float | None) -> str:
    if job.memory.trajectory_gib is not None:
        room = f"memory.trajectory_gib has room for {cached:.0%}"
    elif host:
        room = f"Half of its spare memory, which is not in the table, has room for {cached:.0%}"
    else:
        room = "They get at most half of its spare memory (give --host-memory)"
    return (
        f"To skip the frozen layers in the update, all chunks' caches would take {wanted / GIB:.1f} GiB on that host.\n"
        f"  {room}. The update recomputes any that are missing."
    )


def _disk(job: Config, kind: JobKind, tensors: Tensors) -> str:
    (steps, every), sizes = kind.schedule(job), tensors.checkpoint
    saves = count_saves(every, steps)
    kept = min(job.train.keep_checkpoints or sizes.default_keep(), saves)
    best = " and the best" * kind.learns_from_rollouts
    return (
        f"\nDisk: up to {sizes.peak(kept) / 1e9:.3g} GB for the whole run, which keeps {kept} of its {saves} "
        f"checkpoints{best} ({sizes.weights / 1e9:.3g} GB each, and {sizes.optimizer / 1e9:.3g} GB of optimiser state)."
    )


def _time(job: ResolvedConfig, kind: JobKind, flops: dict[str, float], tflops: float | None, memory: float) -> str:
    name, guess = typical_gpu(memory / GIB)
    seconds = {phase: count / (job.ranks * (tflops or guess) * 1e12) for phase, count in flops.items()}
    time = spell_duration(whole := sum(seconds.values()))
    if kind.learns:
        steps = kind.schedule(job)[0]
        phases = ", ".join(f"{phase} {spell_duration(part)}" for phase, part in seconds.items())
        time += f" per training step ({phases}), and {spell_duration(whole * steps)} for {steps} steps"
    assumed = [f"{tflops:g} TFLOP/s" if tflops else f"{guess} TFLOP/s (a guess for {name}; see --tflops)"]
    if not kind.learns_from_demos:
        assumed += [f"episodes of {MEAN_LENGTH:.0%} of the horizon", "simulators that keep up"]
    assumed += [f"{KEPT_GROUPS:.0%} of groups kept"] * (kind.learns_from_rollouts and job.algorithm.filters)
    return f"Time: about {time}.\n  It assumes {', '.join(assumed)}."


def _table(title: str, phases: dict[str, Parts]) -> str:
    names = dict.fromkeys(name for parts in phases.values() for name, size in parts.items() if size)
    in_order = sorted(names, key=lambda name: -max(parts.get(name, 0) for parts in phases.values()))
    rows = {f"  {name}": [parts.get(name, 0) for parts in phases.values()] for name in in_order}
    rows["  total"] = [total(parts) for parts in phases.values()]
    lines = [f"\n{title:<36}" + "".join(f"{phase:>9}" for phase in phases)]
    for name, sizes in rows.items():
        lines.append(f"{name:<36}" + "".join(f"{size / GIB:9.2f}" if size else f"{'-':>9}" for size in sizes))
    return "\n".join(lines)
