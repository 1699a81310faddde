"""Writes the weights under the names of the original code."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import save_file

from vla_rl.checkpoints.merged_lora import export_updates, read_updates
from vla_rl.policy import DTYPES
from vla_rl.storage.location import ONLY_SHARD

if TYPE_CHECKING:
    from .checkpoint import FlowCheckpoint


def write_published(checkpoint: FlowCheckpoint, folder: Path, precision: str | None) -> None:
    """As one file, since LeRobot reads no shards."""
    description, policy, dtype = checkpoint.description, checkpoint.load(), DTYPES[precision] if precision else None
    weights = policy.module.state_dict()
    export_updates(read_updates(policy), weights, folder, dtype)
    if description.layout != "new":
        weights = description.naming.to_published(weights, description.architecture.family)
    written: set[int] = set()
    for name, weight in weights.items():  # safetensors refuses a tensor that has two names
        weights[name] = weight.to(dtype or weight.dtype, copy=weight.data_ptr() in written)
        written.add(weight.data_ptr())
    save_file(weights, folder / ONLY_SHARD, {"format": "pt"})
