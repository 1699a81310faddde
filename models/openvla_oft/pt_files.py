"""Reads the `.pt` checkpoints of single modules, such as the action head, without unpickling them."""

from __future__ import annotations

import contextlib
import math
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_rl.errors import InputError
from vla_rl.storage import pickles
from vla_rl.storage.pickles import Call, Name, Unsupported
from vla_rl.utils.limits import refuse_lfs_pointer

if TYPE_CHECKING:
    from torch import Tensor

_ZIP_MAGIC = b"PK\x03\x04"
_FUNCTIONS = {"torch._utils _rebuild_parameter", "torch._utils _rebuild_tensor_v2"}
_STORAGES = {  # torch's name of the dtype, and its size in bytes
    "torch BFloat16Storage": ("bfloat16", 2),
    "torch HalfStorage": ("float16", 2),
    "torch FloatStorage": ("float32", 4),
    "torch DoubleStorage": ("float64", 8),
}


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    length: int
    nbytes: int


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def state_dict_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """Validates the file, without importing torch."""
    return {name: view.shape for name, view in _index(file)[0].items()}


def read_state_dict(file: Path) -> dict[str, Tensor]:
    import torch

    views, entries = _index(file)
    storages = {}
    with _naming_errors(file), zipfile.ZipFile(file) as archive:
        for storage, entry in entries.items():
            content, dtype = bytearray(archive.read(entry)), getattr(torch, storage.dtype)
            storages[storage] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return {name: storages[v.storage].as_strided(v.shape, v.stride, v.offset) for name, v in views.items()}


def _index(file: Path) -> tuple[dict[str, _View], dict[_Storage, zipfile.ZipInfo]]:
    """Where each tensor is in its storage, and where each storage is in the archive."""
    refuse_lfs_pointer(file)
    with _naming_errors(file):
        if not zipfile.is_zipfile(file):
            raise _not_a_zip(file)
        content, entries = pickles.read_pickle(file, _FUNCTIONS)
        views = _views(content)
        storages = {view.storage: entries[f"data/{view.storage.key}"] for view in views.values()}
        if len({storage.key for storage in storages}) < len(storages):
            raise ValueError("a storage has two types")
        if any(entry.file_size != storage.nbytes for storage, entry in storages.items()):
            raise ValueError("a storage has the wrong size")
        return views, storages


@contextlib.contextmanager
def _naming_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Unsupported as error:
        raise InputError(
            f"{file} holds something other than tensors of floats ({error}), and nothing in it was run. "
            "Save the module's state_dict() alone."
        ) from None
    except pickles.DAMAGE as error:
        raise InputError(f"{file} is damaged ({type(error).__name__}: {error!s:.200}). Download it again.") from None


def _not_a_zip(file: Path) -> InputError:
    """A truncated zip has lost its directory. But the pickle comes first, and tells how many bytes should follow."""
    with file.open("rb") as stream:
        start = stream.read(pickles.MAX_PICKLE_BYTES)
    if not _ZIP_MAGIC.startswith(start[:4]):
        return InputError(f"{file} is not the zip archive that torch.save writes since 1.6. Download or save it again.")
    size = least = file.stat().st_size
    with contextlib.suppress(struct.error, *pickles.DAMAGE):
        views = _views(pickles.parse(start[30 + sum(struct.unpack_from("<HH", start, 26)) :], _FUNCTIONS))
        least = max(size, sum(storage.nbytes for storage in {view.storage for view in views.values()}))
    return InputError(
        f"{file} is cut short: it has {size:,} bytes, and should have more than {least:,}. Download or copy it again."
    )


def _views(content: Any) -> dict[str, _View]:
    if not isinstance(content, dict):
        raise Unsupported("it is not a flat dict of them")
    return {name: _view(value) for name, value in content.items()}


def _view(value: Any) -> _View:
    match value:
        case Call("torch._utils _rebuild_parameter", (Call("torch._utils _rebuild_tensor_v2") as tensor, _, _)):
            return _view(tensor)
        case Call("torch._utils _rebuild_tensor_v2", (reference, offset, shape, stride, _, _)):
            storage = _storage(reference)
        case _:
            raise Unsupported("it is not a flat dict of them")
    if len(shape) > 8 or not all(type(n) is int and 0 <= n < 1 << 40 for n in (offset, *shape, *stride)):
        raise ValueError("a tensor has impossible sizes")
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if (count := math.prod(shape)) and max(count, last + 1) > storage.length:
        raise ValueError("a tensor is larger than its storage")
    return _View(storage, offset, tuple(shape), tuple(stride))


def _storage(reference: Any) -> _Storage:
    match reference:
        case Call("persistent_load", ("storage", Name(kind), str(key), _, int(length))) if kind in _STORAGES:
            dtype, itemsize = _STORAGES[kind]
            return _Storage(key, dtype, length, length * itemsize)
    raise Unsupported("another kind of storage")
