"""Reads a state dict that `torch.save` wrote, without unpickling it.

The pickle's opcodes are walked into inert values. A name in it is only ever compared: never imported, never called.
"""

from __future__ import annotations

import io
import math
import pickletools
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_rl.errors import InputError
from vla_rl.utils.limits import refuse_lfs_pointer

if TYPE_CHECKING:
    from torch import Tensor

MAX_PICKLE_BYTES = 2 << 20  # some 10,000 tensors
_ZIP_MAGIC = b"PK\x03\x04"
_STORAGES = {  # torch's name of the type, and its size
    "torch BFloat16Storage": ("bfloat16", 2),
    "torch HalfStorage": ("float16", 2),
    "torch FloatStorage": ("float32", 4),
    "torch DoubleStorage": ("float64", 8),
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class _Name:
    text: str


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


class _Foreign(Exception):
    """Something that no state dict holds."""


def side_file_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """Checks the file, with no need for torch."""
    return {name: view.shape for name, view in _index(file)[1].items()}


def read_side_file(file: Path) -> dict[str, Tensor]:
    import torch

    root, views = _index(file)
    storages = {}
    with zipfile.ZipFile(file) as archive:
        for storage in {view.storage for view in views.values()}:
            try:
                content = bytearray(archive.read(f"{root}/data/{storage.key}"))
            except (zipfile.BadZipFile, EOFError) as error:
                raise InputError(f"{file} is damaged ({error}). Download it again.") from None
            dtype = getattr(torch, storage.dtype)
            storages[storage] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return {name: storages[v.storage].as_strided(v.shape, v.stride, v.offset) for name, v in views.items()}


def _index(file: Path) -> tuple[str, dict[str, _View]]:
    """The archive's one folder, and where each tensor is in it."""
    refuse_lfs_pointer(file)
    try:
        if not zipfile.is_zipfile(file):
            raise _not_a_zip(file)
        with zipfile.ZipFile(file) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
            # So nothing in it can be larger than the file.
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
                raise ValueError("it is compressed, which torch.save never does")
            if sum(entry.file_size for entry in entries.values()) > file.stat().st_size:
                raise ValueError("its entries overlap")
            root = archive.namelist()[0].partition("/")[0]
            if (size := entries[f"{root}/data.pkl"].file_size) > MAX_PICKLE_BYTES:
                raise ValueError(f"its list of tensors has {size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}")
            if f"{root}/byteorder" in entries and archive.read(f"{root}/byteorder") != b"little":
                raise ValueError("it is not little-endian")
            views = _state_dict(archive.read(f"{root}/data.pkl"))
        storages = {view.storage for view in views.values()}
        if len({storage.key for storage in storages}) < len(storages):
            raise ValueError("a storage has two types")
        if any(entries[f"{root}/data/{storage.key}"].file_size != storage.nbytes for storage in storages):
            raise ValueError("a storage has the wrong size")
        return root, views
    except InputError:
        raise
    except _Foreign as error:
        raise InputError(
            f"{file} holds something other than tensors of floats ({error}), and nothing in it was run. "
            "Save the module's state_dict() alone."
        ) from None
    except (zipfile.BadZipFile, OSError, EOFError, RuntimeError, ValueError, TypeError, LookupError) as error:
        raise InputError(f"{file} is damaged ({type(error).__name__}: {error}). Download it again.") from None


def _not_a_zip(file: Path) -> InputError:
    """A zip's directory is at its end. But the pickle comes first, and tells how much should follow."""
    with file.open("rb") as stream:
        start = stream.read(MAX_PICKLE_BYTES)
    if not _ZIP_MAGIC.startswith(start[:4]):
        return InputError(f"{file} is not the zip archive that torch.save writes since 1.6. Download or save it again.")
    size = file.stat().st_size
    try:
        views = _state_dict(start[30 + sum(struct.unpack_from("<HH", start, 26)) :])
        least = sum(storage.nbytes for storage in {view.storage for view in views.values()})
    except (_Foreign, struct.error, ValueError, TypeError, LookupError):
        least = 0
    return InputError(
        f"{file} is cut short: it has {size:,} bytes, and should have more than {max(least, size):,}. "
        "Download or copy it again."
    )


def _state_dict(pickled: bytes) -> dict[str, _View]:
    content = _walk(pickled)
    if not isinstance(content, dict) or not all(isinstance(value, _View) for value in content.values()):
        raise _Foreign("it is not a flat dict of them")
    return content


def _walk(pickled: bytes) -> Any:
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(io.BytesIO(pickled)):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                below_marks.append(stack)
                stack = []
            case "TUPLE":
                items, stack = stack, below_marks.pop()
                stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(opcode.name[-1]))][::-1]))
            case "SETITEM":
                value, key = stack.pop(), stack.pop()
                _set_items(stack[-1], [key, value])
            case "SETITEMS":
                items, stack = stack, below_marks.pop()
                _set_items(stack[-1], items)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(_Name(str(argument)))
            case "BINPERSID":
                stack.append(_storage(stack.pop()))
            case "REDUCE":
                arguments = stack.pop()
                stack.append(_instead_of_calling(stack.pop(), arguments))
            case "BUILD":
                stack.pop()  # a state dict's `_metadata`
            case name:
                raise _Foreign(f"the opcode {name}")
    [content] = stack
    return content


def _set_items(target: Any, items: list[Any]) -> None:
    if not isinstance(target, dict) or not all(isinstance(key, str) for key in items[::2]):
        raise _Foreign("a key that is not text")
    target.update(zip(items[::2], items[1::2], strict=True))


def _storage(reference: Any) -> _Storage:
    match reference:
        case ("storage", _Name(kind), str(key), _, int(length)) if kind in _STORAGES:
            dtype, itemsize = _STORAGES[kind]
            return _Storage(key, dtype, length, length * itemsize)
    raise _Foreign("another kind of storage")


def _instead_of_calling(function: Any, arguments: Any) -> Any:
    match function, arguments:
        case _Name("collections OrderedDict"), ():
            return {}
        case _Name("torch._utils _rebuild_parameter"), (_View() as view, _, _):
            return view
        case _Name("torch._utils _rebuild_tensor_v2"), (_Storage() as storage, offset, shape, stride, _, _):
            return _view(storage, offset, shape, stride)
        case _Name(text), _:
            raise _Foreign(f"a call of {text[:80]!r}")
    raise _Foreign("a call")


def _view(storage: _Storage, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> _View:
    if len(shape) > 8 or not all(type(n) is int and 0 <= n < 1 << 40 for n in (offset, *shape, *stride)):
        raise ValueError("a tensor has impossible sizes")
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if (count := math.prod(shape)) and max(count, last + 1) > storage.length:
        raise ValueError("a tensor is larger than its storage")
    return _View(storage, offset, tuple(shape), tuple(stride))
