"""Safetensors files: what is wrong with one, and its tensors."""

from __future__ import annotations

import json
import mmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vla_rl.errors import InputError
from vla_rl.utils.limits import refuse_lfs_pointer

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 16 << 20  # some 100,000 tensors
_WINDOW_BYTES = 256 << 20
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


def shard_names(file: Path) -> list[str]:
    """Checks the file, with no need for torch."""
    return list(_header(file)[1])


def map_shard(file: Path) -> dict[str, Tensor]:
    """The tensors, mapped and not read, so that the ranks of a node share them.

    A page counts as the process's memory until its whole mapping is dropped. The library maps a file in one piece,
    which adds a shard to the peak of whoever copies the tensors; these windows go as they are used up.
    """
    import torch

    start, entries = _header(file)
    tensors, size = {}, file.stat().st_size
    low = high = 0
    with file.open("rb") as stream:
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = (start + offset for offset in entry["data_offsets"])
            dtype = getattr(torch, _DTYPES[entry["dtype"]])
            if begin == end:
                tensors[name] = torch.empty(entry["shape"], dtype=dtype)
                continue
            if end > high:
                low, high = begin - begin % mmap.ALLOCATIONGRANULARITY, min(max(end, begin + _WINDOW_BYTES), size)
                window = memoryview(mmap.mmap(stream.fileno(), high - low, access=mmap.ACCESS_COPY, offset=low))
            tensors[name] = torch.frombuffer(window[begin - low : end - low], dtype=dtype).view(entry["shape"])
    return tensors


def _header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data start, and each tensor's entry."""
    refuse_lfs_pointer(file)
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            start = 8 + int.from_bytes(stream.read(8), "little")
            if start > MAX_HEADER_BYTES:
                raise ValueError(f"its header would have {start:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            if size < start:
                raise _cut_short(file, size, f"more than {start:,}")
            entries = json.loads(stream.read(start - 8))
        entries.pop("__metadata__", None)
        whole = start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        if size < whole:
            raise _cut_short(file, size, f"{whole:,}")
        with safe_open(file, framework="numpy"):  # checks every offset and shape
            pass
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is damaged, or is not a safetensors file ({error}). Download it again.") from None
    if others := {entry["dtype"] for entry in entries.values()} - set(_DTYPES):
        raise InputError(f"{file} holds tensors of type {min(others)}. Use a checkpoint that is not quantised.")
    return start, entries


def _cut_short(file: Path, size: int, wanted: str) -> InputError:
    return InputError(
        f"{file} is cut short: it has {size:,} bytes, and should have {wanted}. Download or copy it again."
    )
