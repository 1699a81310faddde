"""Reading weights under any of their names, and writing them under the original's."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vla_rl.errors import InputError
from vla_rl.policy import DTYPES
from vla_rl.storage.location import ONLY_SHARD

from .modeling import FlowModel

if TYPE_CHECKING:
    from .checkpoint import FlowCheckpoint


def load_model(checkpoint: FlowCheckpoint) -> FlowModel:
    """The weights stay mapped from their files, in their stored types, until the policy is placed."""
    folder, sizes = checkpoint.folder, checkpoint.architecture
    stored = {name: w for file in checkpoint.weight_files() for name, w in load_file(folder / file).items()}
    weights = checkpoint.description.naming.from_published(stored, sizes.family)
    with torch.device("meta"):
        model = FlowModel(sizes)
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {folder} are not those of the {sizes.family} model that its config describes. "
            f"Download or copy the checkpoint again. {error!s:.1000}"
        ) from None
    return model


def write_published(checkpoint: FlowCheckpoint, folder: Path, precision: str | None) -> None:
    """As one file, since LeRobot reads no shards."""
    description = checkpoint.description
    weights: dict[str, Tensor] = load_model(checkpoint).state_dict()
    if description.layout != "new":
        weights = description.naming.to_published(weights, description.architecture.family)
    written: set[int] = set()
    for name, weight in weights.items():  # safetensors refuses a tensor that has two names
        weights[name] = weight.to(DTYPES[precision] if precision else weight.dtype, copy=weight.data_ptr() in written)
        written.add(weight.data_ptr())
    save_file(weights, folder / ONLY_SHARD, {"format": "pt"})
