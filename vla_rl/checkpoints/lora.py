"""LoRA on any policy, through peft. Importing this module imports peft, so only users of LoRA do."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor

from vla_rl.checkpoints.merged_lora import Factors, merge, read_updates, without, write_updates
from vla_rl.checkpoints.shards import size_of, write_weights
from vla_rl.errors import InputError, MachineError
from vla_rl.policy import DTYPES, Policy

_NAME = "default"  # peft's name for an only adapter, which its files leave out
_PREFIX = "base_model.model."


class Adapter:
    """The LoRA layers in a policy's module. The module holds all their state, so any number of these may exist."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._module = policy, policy.module
        modules = self._module.named_modules()
        self.layers: dict[str, Any] = {name: layer for name, layer in modules if isinstance(layer, LoraLayer)}

    @classmethod
    def new(cls, policy: Policy) -> "Adapter":
        return cls._inject(policy, [name for name in policy.lora_layers() if not _in_new_module(policy, name)])

    @classmethod
    def read(cls, policy: Policy, file: Path) -> "Adapter":
        """The tensors' names say which layers are adapted, so that nothing in adapter_config.json reaches peft."""
        saved, frozen = load_file(file), policy.frozen_modules()
        for part, module in policy.module.named_modules():
            if module in frozen and any(key.startswith(f"{_PREFIX}{part}.") for key in saved):
                raise InputError(
                    f"The adapter {file} also trains the model's {part}, which this job freezes. Merge it with "
                    "`vla-rl export` and start from the result, or do not freeze that part."
                )
        layers = [name for name in policy.lora_layers() if f"{_PREFIX}{name}.lora_A.weight" in saved]
        if not layers:
            raise _misfit(file, "any layer")
        adapter = cls._inject(policy, layers)
        own = adapter.weights()
        for name in sorted({*own, *saved}):
            if name not in own or name not in saved or own[name].shape != saved[name].shape:
                raise _misfit(file, name)
            own[name].data = saved[name].to(torch.float32, copy=True)
        return adapter

    @classmethod
    def _inject(cls, policy: Policy, layers: Sequence[str]) -> "Adapter":
        """Changes the module in place, and freezes all of it but the adapter and the policy's `new_modules`."""
        if not layers:
            kind = policy.checkpoint.settings.kind
            raise InputError(f"Models of kind {kind!r} have no layer for LoRA. Leave model.lora_rank out.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # the same on every rank
            inject_adapter_in_model(_config(policy, layers), policy.module, _NAME)
        # The fast path of torch's transformer layers reads their weights directly, and would bypass the adapter.
        torch.backends.mha.set_fastpath_enabled(False)
        adapter = cls(policy)
        for parameter in adapter.weights().values():
            parameter.requires_grad_(True)
        return adapter

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds, under peft's names."""
        return {
            _PREFIX + name.replace(f".{_NAME}.weight", ".weight"): tensor
            for name, tensor in self._module.named_parameters()
            if ".lora_A." in name or ".lora_B." in name or _in_new_module(self._policy, name)
        }

    def write_config(self, folder: Path) -> None:
        config = _config(self._policy, list(self.layers), modules_to_save=list(self._policy.new_modules) or None)
        config.save_pretrained(str(folder))

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """Sets its scale to 0. peft's own switch also sets `requires_grad`, on only one of FSDP's two copies."""
        try:
            for layer in self.layers.values():
                layer.set_scale(_NAME, 0)
            yield
        finally:
            for layer in self.layers.values():
                layer.set_scale(_NAME, 1)

    def base_weights(self) -> dict[str, Tensor]:
        """The module's state under the names that it had before the adapter."""
        state = self._module.state_dict().items()
        return {n.replace(".base_layer.", "."): w for n, w in state if ".lora_A." not in n and ".lora_B." not in n}

    def factors(self, layer: str) -> Factors:
        wrapped = self.layers[layer]
        return Factors(wrapped.lora_A[_NAME].weight, wrapped.lora_B[_NAME].weight, torch.tensor(wrapped.scaling[_NAME]))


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


def _config(policy: Policy, layers: Sequence[str], **options: Any) -> LoraConfig:
    settings = policy.checkpoint.settings
    assert settings.lora_rank and settings.lora_alpha
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        init_lora_weights="gaussian",  # as OpenVLA, SimpleVLA-RL and RLinf, whose learning rates assume it
        target_modules=list(layers),
        base_model_name_or_path=settings.path,
        **options,
    )


def _in_new_module(policy: Policy, name: str) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in policy.new_modules)


def _misfit(file: Path, where: str) -> InputError:
    return InputError(
        f"The adapter {file} does not fit its base at {where[:200]}. Leave out the model.* keys that differ from "
        "those that it was trained with, or copy it again."
    )
