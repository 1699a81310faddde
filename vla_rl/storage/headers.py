"""Reads and validates the header of a safetensors file, without torch."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from vla_rl.errors import InputError
from vla_rl.utils.limits import refuse_lfs_pointer

MAX_HEADER_BYTES = 16 << 20  # about 100,000 tensors


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors names it, such as BF16
    shape: list[int]


def read_header(file: Path) -> dict[str, StoredTensor]:
    """By name, in the order of their data."""
    refuse_lfs_pointer(file)
    try:
        _check_length(file)
        with safe_open(file, framework="numpy") as opened:  # checks every offset and shape
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {name: StoredTensor(tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()}
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged, or is not a safetensors file ({error}). Download or copy it again."
        ) from None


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
