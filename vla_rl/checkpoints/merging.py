"""From a policy with a LoRA adapter to a plain checkpoint, one shard at a time."""

import shutil
from pathlib import Path

from torch import Tensor

from vla_rl.checkpoints.lora import Adapter
from vla_rl.checkpoints.merged_lora import merge, read_updates, without, write_updates
from vla_rl.checkpoints.shards import size_of, write_weights
from vla_rl.errors import MachineError
from vla_rl.policy import DTYPES, Policy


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
    needed = sum(size_of(weight, dtype) for weight in weights.values())
    if needed > (free := shutil.disk_usage(folder).free):
        raise MachineError(f"Merging needs {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free.")

    def merged(name: str, weight: Tensor) -> Tensor:
        layer = name.removesuffix(".weight")
        return merge(without(weight, earlier.get(layer, [])), updates[layer], dtype) if layer in updates else weight

    write_weights(weights, folder, dtype, merged)
