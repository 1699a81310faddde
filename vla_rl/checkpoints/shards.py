"""Sharded tensors to safetensors files and back. A file holds whole tensors, so any number of ranks can read it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from vla_rl.storage.manifest import Written, seal_file
from vla_rl.utils import activity


def split_into_files(tensors: Mapping[str, Tensor], stem: str, size: Callable[[Tensor], int], file_bytes: int) -> Any:
    pattern = f"{stem}{{suffix}}.safetensors"
    return split_state_dict_into_shards_factory(
        dict(tensors), get_storage_size=size, filename_pattern=pattern, max_shard_size=file_bytes
    )


def write_index(split: Any, folder: Path, stem: str) -> None:
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_shards(tensors: Mapping[str, Tensor], folder: Path, stem: str, file_bytes: int) -> Written:
    """A collective: the ranks gather one file each, and then write side by side, in Hugging Face's layout."""
    rank, world = dist.get_rank(), dist.get_world_size()
    split = split_into_files(tensors, stem, size_of, file_bytes)
    files, written = list(split.filename_to_tensors.items()), Written({})
    for first in range(0, len(files), world):
        own = {}
        for owner, (_, names) in enumerate(files[first : first + world]):
            for name in names:
                whole = _whole(tensors[name])
                if owner == rank:
                    own[name] = whole.detach().to("cpu", copy=True).contiguous()
        if own and not written.error:
            file = folder / files[first + rank][0]
            try:
                save_file(own, file, {"format": "pt"})
                written.files[file.name] = seal_file(file)
            except (OSError, SafetensorError) as error:  # raising would leave the others in the next gather
                written = Written({}, f"{file}: {error}")
        activity.beat()
    if rank == 0:
        try:
            write_index(split, folder, stem)
        except OSError as error:
            return Written({}, str(error))
    return written


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)  # NCCL cannot gather what is offloaded
    return on_device.full_tensor()


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def optimizer_tensors(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, Tensor]:
    """Its state by the parameters' names. Its settings are the config's, and are not saved."""
    return {
        f"{name}.{key}": value
        for name, parameter in module.named_parameters()
        for key, value in sorted(optimizer.state.get(parameter, {}).items())  # as restored, so the files are the same
    }


def restore_optimizer(optimizer: torch.optim.Optimizer, module: nn.Module, folder: Path, on_host: bool = False) -> None:
    """Each rank takes its own rows, with no collective."""
    parameters: dict[str, Any] = dict(module.named_parameters())
    for file in sorted(folder.glob("optimizer*.safetensors")):
        with safe_open(file, framework="pt") as saved:
            for full_name in saved.keys():  # noqa: SIM118  (it is no dict)
                name, _, key = full_name.rpartition(".")
                parameter = parameters[name]
                value = saved.get_tensor(full_name).to(parameter.device, copy=True)
                if key != "step" and isinstance(parameter, DTensor):
                    value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
                home = "cpu" if on_host and key != "step" else parameter.device
                optimizer.state[parameter][key] = value.to(home, copy=True)  # a slice would keep the whole alive
        activity.beat()
