"""The settings that make a job fit."""

import itertools
from collections.abc import Callable
from typing import Any

from vla_rl.config.schema import Config
from vla_rl.runtime.memory import LEARNING, Purpose, actors_per_rank

Changes = dict[str, Any]  # dotted keys


def settings_that_fit(config: Config, purpose: Purpose, fits: Callable[[Config], bool]) -> Changes | None:
    """The mildest changes, or None if there are none. What changes the results comes last."""
    for choice in itertools.product(*([{}, *options] for options in _levers(config, purpose))):
        changes = {key: value for option in reversed(choice) for key, value in option.items()}
        if fits(with_changes(config, changes)):
            return changes
    return None


def spell(changes: Changes) -> str:
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items())


def with_changes(config: Config, changes: Changes) -> Config:
    """Without validation, which is too slow for a search."""
    for key, value in changes.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def _levers(config: Config, purpose: Purpose) -> list[list[Changes]]:
    """The dearest lever first, and each one's mildest setting first."""
    memory, actors, chunks = config.memory, actors_per_rank(config), config.train.micro_batch_chunks
    assert config.rollout.envs_per_actor
    envs = [{"rollout.envs_per_rank": count * config.rollout.envs_per_actor} for count in (4, 2, 1) if count < actors]
    if purpose not in LEARNING:
        return [envs]
    offloads = {"none": ["optimizer", "all"], "optimizer": ["all"], "all": []}[memory.offload]
    return [
        [] if config.model.lora_rank else [{"model.lora_rank": 32}],
        [{"memory.offload": offload} for offload in offloads if config.device == "cuda"],
        envs,
        [{"memory.shard_group": None}] if memory.shard_group else [],
        [{"train.micro_batch_chunks": size} for size in (4, 2, 1) if size < chunks],
        [] if memory.activation_checkpointing else [{"memory.activation_checkpointing": True}],
        [{"memory.trajectory_gib": 1}] if purpose == "train" else [],
    ]
