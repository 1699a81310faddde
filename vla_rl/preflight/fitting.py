"""Whether a job fits into this machine's memory, and the settings that make it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import ResolvedConfig
from vla_rl.errors import MachineError
from vla_rl.jobs import JobKind
from vla_rl.machine.gpus import read_cards
from vla_rl.machine.hardware import ENOUGH_ACTORS
from vla_rl.machine.host import Machine
from vla_rl.preflight.memory import Estimate, actors_per_rank, estimate
from vla_rl.suite import Suite
from vla_rl.utils.limits import GIB

Changes = dict[str, Any]  # dotted keys
_USEFUL_MICRO_BATCH = 4  # the room that `auto` is left. A 7B pass of fewer chunks is too small for a fast GPU
_SURE = 1.15  # the estimate of tensors was measured to be within this


@dataclass(frozen=True)
class Room:
    """This machine's free bytes, against a job's needs."""

    host: int
    card: int | None  # the least of the ranks' cards, if that is known
    needs: Callable[[ResolvedConfig], Estimate]

    @classmethod
    def of(
        cls, machine: Machine, config: ResolvedConfig, kind: JobKind, suite: Suite, checkpoint: Checkpoint | None
    ) -> "Room":
        cards = read_cards(config.ranks) if config.device == "cuda" else []
        card = min((card.free for card in cards), default=None)
        return cls(machine.free_memory.amount, card, lambda config: estimate(config, kind, suite, checkpoint))

    def holds(self, config: ResolvedConfig) -> bool:
        needs = self.needs(config)
        return needs.host_peak <= self.host and (self.card is None or needs.gpu_peak <= self.card)

    def check(self, config: ResolvedConfig, kind: JobKind) -> list[str]:
        """Refuses a job whose tensors alone are well past the limit. Returns a warning for a closer case."""
        needs = self.needs(config)
        on_card = self.card is not None and needs.gpu_peak > self.card
        hopeless_on_host = needs.surely_on_host > _SURE * self.host + GIB
        if not (on_card or hopeless_on_host):
            return []  # `resources.check_memory` warns of the host
        need, free, where = (
            (needs.host_peak, self.host, "this host") if hopeless_on_host else (needs.gpu_peak, self.card or 0, "a GPU")
        )
        changes = settings_that_fit(config, kind, self.holds)
        fix = f"It fits with: {spell(changes)}" if changes else "No setting makes it fit."
        message = f"The job needs about {need / GIB:.1f} GiB on {where}, which has {free / GIB:.1f} GiB free. {fix}"
        if config.memory.check and (hopeless_on_host or needs.surely_on_gpu > _SURE * free):
            raise MachineError(
                f"{message}\n`vla-rl plan` shows the parts. To try all the same, set memory.check=false."
            )
        return [message]


def choose_sharding(config: ResolvedConfig, ranks_per_node: int, fits: Callable[[ResolvedConfig], bool]) -> Changes:
    """The shard group and ZeRO stage with the least traffic that fit, where they are not given.

    Links between nodes are the slowest, so any stage within a node comes before a group that spans nodes.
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
    """Takes env actors from each rank until the job fits, or one is left.

    Beyond `ENOUGH_ACTORS` they get only the memory that the update can spare without becoming slower.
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
    """The mildest changes, or None if there are none. What changes the results comes last."""
    for choice in itertools.product(*([{}, *options] for options in _memory_options(config, kind))):
        changes = {key: value for option in reversed(choice) for key, value in option.items()}
        if fits(with_changes(config, changes)):
            return changes
    return None


def spell(changes: Changes) -> str:
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items())


def with_changes(config: ResolvedConfig, changes: Changes) -> ResolvedConfig:
    """Without validation, which is too slow for a search."""
    for key, value in changes.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def _memory_options(config: ResolvedConfig, kind: JobKind) -> list[list[Changes]]:
    """The most costly option first, and each one's mildest setting first."""
    memory, actors, chunks = config.memory, actors_per_rank(config), config.train.micro_batch_chunks
    envs = [{"rollout.envs_per_rank": count * config.rollout.envs_per_actor} for count in (4, 2, 1) if count < actors]
    if not kind.learns:
        return [envs]
    offloads = {"none": ["optimizer", "all"], "optimizer": ["all"], "all": []}[memory.offload]
    return [
        [] if config.model.lora_rank else [{"model.lora_rank": 32}],
        [{"memory.offload": offload} for offload in offloads if config.device == "cuda"],
        envs,
        [{"memory.shard_group": None}] if memory.shard_group else [],
        [{"memory.zero_stage": None}] if memory.zero_stage else [],
        [{"train.micro_batch_chunks": size} for size in (4, 2, 1) if size < chunks],
        [] if memory.activation_checkpointing else [{"memory.activation_checkpointing": True}],
        [{"memory.trajectory_gib": 1}] if kind.learns_from_rollouts else [],
    ]
