"""Maps the tensors of a safetensors file into memory."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from vla_rl.errors import InputError
from vla_rl.storage.headers import read_header

if TYPE_CHECKING:
    from torch import Tensor

_MIN_MAPPING_BYTES, _MAX_MAPPINGS = 256 << 20, 4


def shard_names(file: Path) -> list[str]:
    """The names of its tensors, in the order of their data. It validates the file, without importing torch."""
    header = read_header(file)
    if others := {tensor.dtype for tensor in header.values()} - {"BF16", "F16", "F32", "F64"}:
        raise InputError(f"{file} holds tensors of type {min(others)}. Use a checkpoint that is not quantised.")
    return list(header)


def map_shard(file: Path) -> dict[str, Tensor]:
    """The tensors, memory-mapped, so that the ranks of a node share them.

    A page that was read counts as the process's memory until all tensors of its mapping are freed. With one mapping,
    copying the tensors would add a whole shard to the peak. So the file is mapped again for each part of it.
    Each mapping takes address space for the whole file, which strict overcommit counts, so there are at most four.
    """
    tensors, names = {}, shard_names(file)[::-1]
    part = max(_MIN_MAPPING_BYTES, file.stat().st_size / _MAX_MAPPINGS)
    while names:
        with safe_open(file, framework="pt") as shard:
            mapped = 0
            while names and mapped < part:
                name = names.pop()
                tensors[name] = shard.get_tensor(name)
                mapped += tensors[name].nbytes
    return tensors
