"""LoRA on any policy, through peft. Importing this module imports peft, so only users of LoRA do."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file
from torch import Tensor

from vla_rl.checkpoints.merged_lora import Factors
from vla_rl.errors import InputError
from vla_rl.policy import Policy

_NAME = "default"  # peft's name for an only adapter, which its files leave out
_PREFIX = "base_model.model."


class Adapter:
    """Changes the policy's module in place, and freezes all of it but the adapter and the base's `new_modules`."""

    def __init__(self, policy: Policy, layers: Sequence[str]) -> None:
        settings, self._module = policy.checkpoint.settings, policy.module
        assert settings.lora_rank and settings.lora_alpha
        if not layers:
            raise InputError(f"Models of kind {settings.kind!r} have no layer for LoRA. Leave model.lora_rank out.")
        self._config: dict[str, Any] = {
            "r": settings.lora_rank,
            "lora_alpha": settings.lora_alpha,
            "init_lora_weights": "gaussian",  # as OpenVLA, SimpleVLA-RL and RLinf, whose learning rates assume it
            "target_modules": list(layers),
            "base_model_name_or_path": settings.path,
        }
        self._whole = list(policy.new_modules)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # the same on every rank
            inject_adapter_in_model(LoraConfig(**self._config), self._module, _NAME)
        # That path of torch's own transformer layers reads their weights, and would pass the adapter by.
        torch.backends.mha.set_fastpath_enabled(False)
        self.layers: dict[str, Any] = {name: self._module.get_submodule(name) for name in layers}
        for parameter in self.weights().values():
            parameter.requires_grad_(True)

    @classmethod
    def new(cls, policy: Policy) -> "Adapter":
        whole = tuple(f"{name}." for name in policy.new_modules)
        return cls(policy, [name for name in policy.lora_layers() if not f"{name}.".startswith(whole)])

    @classmethod
    def read(cls, policy: Policy, file: Path) -> "Adapter":
        """The tensors' names say which layers are adapted, so that nothing in adapter_config.json reaches peft."""
        saved, suffix = load_file(file), ".lora_A.weight"
        adapter = cls(policy, [n for n in policy.lora_layers() if f"{_PREFIX}{n}{suffix}" in saved] or _misfit(file))
        own = adapter.weights()
        for name in sorted({*own, *saved}):
            if name not in own or name not in saved or own[name].shape != saved[name].shape:
                _misfit(file, name)
            own[name].data = saved[name].to(torch.float32, copy=True)
        return adapter

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds, under peft's names."""
        whole = tuple(f"{name}." for name in self._whole)
        return {
            _PREFIX + name.replace(f".{_NAME}.weight", ".weight"): tensor
            for name, tensor in self._module.named_parameters()
            if ".lora_A." in name or ".lora_B." in name or name.startswith(whole)
        }

    def write_config(self, folder: Path) -> None:
        LoraConfig(**self._config, modules_to_save=self._whole or None).save_pretrained(str(folder))

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """By its scale: peft's own switch also sets `requires_grad`, on whichever copy FSDP has in place just then."""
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


def _misfit(file: Path, where: str = "any layer") -> Any:
    raise InputError(
        f"The adapter {file} does not fit its base at {where[:200]}. Leave out the model.* keys that differ from "
        "those that it was trained with, or copy it again."
    )
