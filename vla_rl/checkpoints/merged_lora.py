"""The export of a LoRA run keeps the factors that were merged into it.

The run added their product to each layer's output. Added to a bf16 weight instead, a small update is rounded away.
So wherever bf16 is involved, the update is taken out of the weights again, and applied as the run applied it.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vla_rl.checkpoint import MERGED_LORA
from vla_rl.errors import InputError
from vla_rl.policy import Policy


class Factors(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: Tensor  # one number


Updates = dict[str, list[Factors]]  # by layer; several if an adapter was trained on an earlier adapter's export


def read_updates(policy: Policy) -> Updates:
    """Those of the LoRA runs that the policy's checkpoint is the export of."""
    file, module, updates = policy.checkpoint.folder / MERGED_LORA, policy.module, defaultdict(list)
    if not file.exists():
        return {}
    try:
        saved = load_file(file)
        for prefix in sorted({name.rpartition("/")[0] for name in saved}):
            layer = prefix.partition("/")[0]
            factors = Factors(*(saved[f"{prefix}/{part}"] for part in Factors._fields))
            (rank, inputs), (outputs, same_rank) = factors.down.shape, factors.up.shape
            if (outputs, inputs) != _linear(module, layer).weight.shape or rank != same_rank or factors.scale.ndim:
                raise ValueError(f"it does not fit {layer}")
            updates[layer].append(factors)
    except (SafetensorError, OSError, LookupError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error}). Download or copy it again.") from None
    return dict(updates)


def write_updates(updates: Updates, folder: Path) -> None:
    tensors = {
        f"{layer}/{number:03}/{part}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for layer, merged in updates.items()
        for number, factors in enumerate(merged)
        for part, tensor in factors._asdict().items()
    }
    save_file(tensors, folder / MERGED_LORA)


def export_updates(updates: Updates, weights: dict[str, Tensor], folder: Path, dtype: torch.dtype | None) -> None:
    """For `weights` that include the updates: writes the factors, and merges them again where the type changes."""
    if updates:
        write_updates(updates, folder)
    for layer, merged in updates.items():
        if dtype and (weight := weights[f"{layer}.weight"]).dtype != dtype:
            weights[f"{layer}.weight"] = merge(without(weight, merged), merged, dtype)


def product(merged: list[Factors]) -> Tensor:
    """What they add to a layer's weight, in float32."""
    return torch.stack([up.float() @ down.float() * scale for down, up, scale in merged]).sum(0).detach()


def without(weight: Tensor, merged: list[Factors]) -> Tensor:
    """The weight from before the merge, in its own type."""
    return (weight.float() - product(merged)).to(weight.dtype) if merged else weight


def merge(weight: Tensor, merged: list[Factors], dtype: torch.dtype) -> Tensor:
    """The weight is rounded before the update is added, so that `without` gives it back as the run had it."""
    return (weight.to(dtype).float() + product(merged)).to(dtype)


def unmerge_for(policy: Policy, dtype: torch.dtype) -> None:
    """Call it before frozen weights are cast to `dtype`. If everything is float32, the updates stay merged."""
    module, updates = policy.module, read_updates(policy)
    updates = {name: merged for name, merged in updates.items() if not hasattr(_linear(module, name), "merged_up_0")}
    if dtype == torch.float32 and all(_linear(module, name).weight.dtype == dtype for name in updates):
        return
    for name, merged in updates.items():
        layer = _linear(module, name)
        layer.weight.data = without(layer.weight.data, merged).to(dtype)
        for number, (down, up, scale) in enumerate(merged):
            layer.register_buffer(f"merged_down_{number}", down.to(dtype, copy=True), persistent=False)
            layer.register_buffer(f"merged_up_{number}", up.to(dtype, copy=True), persistent=False)
            layer.register_forward_hook(_AddUpdate(number, float(scale)))
        torch.backends.mha.set_fastpath_enabled(False)  # that path reads the layers' weights, and skips their hooks


class _AddUpdate(NamedTuple):
    number: int
    scale: float

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down, up = (getattr(layer, f"merged_{part}_{self.number}").to(output.dtype) for part in ("down", "up"))
        return output + nn.functional.linear(nn.functional.linear(inputs[0], down), up) * self.scale


def _linear(module: nn.Module, name: str) -> Any:
    layer = module.get_submodule(name)
    return getattr(layer, "base_layer", layer)  # a new adapter may wrap it
