"""Validates and loads safetensors files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from vla_rl.errors import InputError
from vla_rl.utils.limits import refuse_lfs_pointer

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 16 << 20  # about 100,000 tensors
_MIN_MAPPING_BYTES, _MAX_MAPPINGS = 256 << 20, 4


def shard_names(file: Path) -> list[str]:
    """The names of its tensors, in the order of their data. It validates the file, without importing torch."""
    refuse_lfs_pointer(file)
    try:
        _check_length(file)
        with safe_open(file, framework="numpy") as shard:  # checks every offset and shape
            dtypes = {name: shard.get_slice(name).get_dtype() for name in shard.offset_keys()}
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is damaged, or is not a safetensors file ({error}). Download it again.") from None
    if others := set(dtypes.values()) - {"BF16", "F16", "F32", "F64"}:
        raise InputError(f"{file} holds tensors of type {min(others)}. Use a checkpoint that is not quantised.")
    return list(dtypes)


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


def _check_length(file: Path) -> None:
    """The library's error for a truncated file does not say how long it should be."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        needed = 8 + int.from_bytes(stream.read(8), "little")
        if needed > MAX_HEADER_BYTES:
            raise ValueError(f"its header would have {needed:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        if has_header := size >= needed:
            header = json.loads(stream.read(needed - 8))
            header.pop("__metadata__", None)
            needed += max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if size < needed:
        raise InputError(
            f"{file} is cut short: it has {size:,} bytes, and should have {'' if has_header else 'more than '}"
            f"{needed:,}. Download or copy it again."
        )
