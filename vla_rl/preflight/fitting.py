"""Whether a job fits into memory, and the settings that make it fit."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from vla_rl.config.schema import Config, ResolvedConfig
from vla_rl.errors import MachineError
from vla_rl.jobs import JobKind
from vla_rl.machine.gpus import read_gpus
from vla_rl.machine.hardware import ENOUGH_ACTORS
from vla_rl.machine.host import Machine
from vla_rl.preflight.memory import MemoryEstimator, actors_per_rank
from vla_rl.preflight.tensors import peak
from vla_rl.utils.limits import GIB
from vla_rl.utils.text import spell_settings

AnyConfig = TypeVar("AnyConfig", bound=Config)
Changes = dict[str, Any]  # dotted keys
_USEFUL_MICRO_BATCH = 4  # `auto` must have room for this many chunks. Fewer leave a fast GPU idle with a 7B model
_TOLERANCE = 1.15  # the estimate of tensors was measured to be within this factor


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a job may use. None is no limit."""

    estimator: MemoryEstimator
    host: float | None
    gpu: float | None  # on the rank's GPU that has the least

    @classmethod
    def free_on(cls, machine: Machine, config: ResolvedConfig, estimator: MemoryEstimator) -> "MemoryBudget":
        gpus = read_gpus(config.ranks) if config.device == "cuda" else []
        return cls(estimator, machine.free_memory.amount, min((gpu.free for gpu in gpus), default=None))

    def fits(self, config: ResolvedConfig) -> bool:
        estimate = self.estimator.estimate(config)
        needs = ((estimate.host_peak, self.host), (estimate.gpu_peak, self.gpu))
        return all(limit is None or need <= limit for need, limit in needs)

    def check(self, config: ResolvedConfig) -> list[str]:
        """Refuses a job whose tensors alone are far over the limit. Returns a warning for a closer case."""
        estimate = self.estimator.estimate(config)
        if self.host is not None and config.ranks * peak(estimate.tensors.on_host()) > _TOLERANCE * self.host + GIB:
            need, free, where, certain = estimate.host_peak, self.host, "this host", True
        elif self.gpu is not None and estimate.gpu_peak > self.gpu:
            need, free, where = estimate.gpu_peak, self.gpu, "a GPU"
            certain = peak(estimate.tensors.on_device()) > _TOLERANCE * free
        else:
            return []  # `resources.check_memory` warns about the host
        changes = settings_that_fit(config, self.estimator.kind, self.fits)
        fix = f"It fits with: {spell_settings(changes)}" if changes else "No setting makes it fit."
        message = f"The job needs about {need / GIB:.1f} GiB on {where}, which has {free / GIB:.1f} GiB free. {fix}"
        if config.memory.check and certain:
            raise MachineError(f"{message}\n`vla-rl plan` shows the breakdown. To try anyway, set memory.check=false.")
        return [message]


def choose_sharding(config: ResolvedConfig, ranks_per_node: int, fits: Callable[[ResolvedConfig], bool]) -> Changes:
    """Unless they are set, the shard group and ZeRO stage that fit with the least communication.

    Links between nodes are the slowest, so any stage within a node is preferred to a group that spans nodes.
    """
    memory, ranks = config.memory, config.ranks
    whole_nodes = [size for size in range(ranks_per_node, ranks + 1, ranks_per_node) if ranks % size == 0]
    groups = [memory.shard_group] if memory.shard_group else whole_nodes
    stages = [memory.zero_stage] if memory.zero_stage else [1, 2, 3]
    for group, stage in itertools.product(groups, stages):
        choice = {"memory.shard_group": group, "memory.zero_stage": stage}
        candidate = with_changes(config, choice)
        # An adapter is too small for its sharding to save much.
        if config.model.lora_rank or fits(candidate if stage == 3 else _with_useful_micro_batch(candidate)):
            break
    return choice


def fit_envs(config: ResolvedConfig, fits: Callable[[ResolvedConfig], bool]) -> ResolvedConfig:
    """Removes env actors from each rank until the job fits, or one is left.

    Actors beyond `ENOUGH_ACTORS` get only the memory that the update can spare without becoming slower.
    """
    if actors_per_rank(config) > ENOUGH_ACTORS:
        sharding = choose_sharding(_with_actors(config, ENOUGH_ACTORS), config.ranks, fits)
        config = _trim(config, ENOUGH_ACTORS, lambda job: fits(_with_useful_micro_batch(with_changes(job, sharding))))
    return _trim(config, 1, fits)


def _trim(config: ResolvedConfig, fewest: int, fits: Callable[[ResolvedConfig], bool]) -> ResolvedConfig:
    while (actors := actors_per_rank(config)) > fewest and not fits(config):
        config = _with_actors(config, actors - 1)
    return config


def _with_actors(config: ResolvedConfig, actors: int) -> ResolvedConfig:
    return with_changes(config, {"rollout.envs_per_rank": actors * config.rollout.envs_per_actor})


def _with_useful_micro_batch(config: ResolvedConfig) -> ResolvedConfig:
    return with_changes(config, {"train.micro_batch_chunks": config.train.micro_batch_chunks or _USEFUL_MICRO_BATCH})


def settings_that_fit(config: ResolvedConfig, kind: JobKind, fits: Callable[[ResolvedConfig], bool]) -> Changes | None:
    """The cheapest changes that make the job fit, or None. Those that change the results are tried last."""
    for choice in itertools.product(*([{}, *options] for options in _memory_options(config, kind))):
        changes = {key: value for option in reversed(choice) for key, value in option.items()}
        if fits(with_changes(config, changes)):
            return changes
    return None


def with_changes(config: AnyConfig, changes: Changes) -> AnyConfig:
    """Without validation, which is too slow for a search."""
    for key, value in changes.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def _memory_options(config: ResolvedConfig, kind: JobKind) -> list[list[Changes]]:
    """The most costly option first. Within an option, the cheapest value first."""
    memory, actors, chunks = config.memory, actors_per_rank(config), config.train.micro_batch_chunks
    envs = [{"rollout.envs_per_rank": count * config.rollout.envs_per_actor} for count in (4, 2, 1) if count < actors]
    if not kind.learns:
        return [envs]
    offloads = {"none": ["optimizer", "all"], "optimizer": ["all"], "all": []}[memory.offload]
    return [
        [] if config.model.lora_rank or kind.from_scratch(config) else [{"model.lora_rank": 32}],
        [{"memory.offload": offload} for offload in offloads if config.device == "cuda"],
        envs,
        [{"memory.shard_group": None}] if memory.shard_group else [],
        [{"memory.zero_stage": None}] if memory.zero_stage else [],
        [{"train.micro_batch_chunks": size} for size in (4, 2, 1) if size < chunks],
        [] if memory.activation_checkpointing else [{"memory.activation_checkpointing": True}],
        [{"memory.trajectory_gib": 1}] if kind.learns_from_rollouts else [],
    ]
