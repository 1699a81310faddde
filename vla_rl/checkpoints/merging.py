"""From a policy with a LoRA adapter to a plain checkpoint, one shard at a time."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from vla_rl.checkpoints.lora import Adapter
from vla_rl.checkpoints.merged_lora import merge, read_updates, without, write_updates
from vla_rl.checkpoints.shards import split_into_files, write_index
from vla_rl.errors import MachineError
from vla_rl.policy import DTYPES, Policy
from vla_rl.sizes import FILE_BYTES


def write_merged(policy: Policy, folder: Path, precision: str | None) -> None:
    """Frees the policy's weights. The default is float32, since in bf16 other loaders lose much of RL's update."""
    adapter, dtype = Adapter(policy), DTYPES[precision or "float32"]
    policy.save_config_files(folder)
    earlier = read_updates(policy)
    updates = earlier | {layer: [*earlier.get(layer, []), adapter.factors(layer)] for layer in adapter.layers}
    write_updates(updates, folder)
    weights = adapter.base_weights()
    for name, parameter in policy.module.named_parameters():
        if ".lora_" not in name:
            parameter.data = parameter.new_empty(0)  # so that a weight is unmapped once it is written
    split = split_into_files(weights, "model", lambda weight: weight.numel() * dtype.itemsize, FILE_BYTES)
    if (needed := split.metadata["total_size"]) > (free := shutil.disk_usage(folder).free):
        raise MachineError(f"Merging needs {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free.")

    def merged(name: str) -> Tensor:
        weight, layer = weights.pop(name), name.removesuffix(".weight")
        if layer in updates:
            weight = merge(without(weight, earlier.get(layer, [])), updates[layer], dtype)
        kept_type = dtype if weight.is_floating_point() else weight.dtype
        return weight.to(kept_type, copy=True, memory_format=torch.contiguous_format)

    for file, names in split.filename_to_tensors.items():
        save_file({name: merged(name) for name in names}, folder / file, {"format": "pt"})
    write_index(split, folder, "model")
