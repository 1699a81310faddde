"""A disk cache, shared by a machine's processes, for arrays that are slow to compute. Any entry can be deleted."""

import contextlib
import hashlib
import json
import math
import mmap
import os
import struct
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.utils.disk import cache_home

FORMAT_VERSION = 1  # also of what the callers store
MOST_BYTES = 4 * 2**30
_START = struct.Struct("<QQ")  # the checksum of all that follows, and the length of the index

Arrays = dict[str, np.ndarray]


def folder() -> Path:
    return cache_home() / "vla-rl" / "libero"


def cached(key: Any, make: Callable[[], Arrays]) -> Arrays:
    """The result of `make`, which must depend only on `key`. The arrays may be memory-mapped: copy any you keep."""
    file = folder() / f"{hashlib.sha256(json.dumps([FORMAT_VERSION, key]).encode()).hexdigest()}.arrays"
    with contextlib.suppress(OSError, ValueError, struct.error):
        return _read(file)
    arrays = make()
    with contextlib.suppress(OSError):
        _write(file, arrays)
    return arrays


def _read(file: Path) -> Arrays:
    with file.open("rb") as stream:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    checksum, length = _START.unpack_from(content)
    if not length or checksum != _checksum(memoryview(content)[8:]):
        raise ValueError(f"{file} is damaged")
    arrays, offset = {}, _START.size + length
    for name, (dtype, shape) in json.loads(content[_START.size : offset]).items():
        offset += -offset % 8
        arrays[name] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    with contextlib.suppress(OSError):
        os.utime(file)  # the least recently used entries are evicted first
    return arrays


def _write(file: Path, arrays: Arrays) -> None:
    index = json.dumps({name: (array.dtype.str, array.shape) for name, array in arrays.items()}).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    _evict(sum(array.nbytes for array in arrays.values()))
    unfinished = file.with_name(f"{uuid.uuid4().hex}.arrays")  # if this process dies, it is evicted like any entry
    try:
        with unfinished.open("xb") as stream:
            stream.seek(_START.size)
            checksum = len(index)
            for array in (np.frombuffer(index, np.uint8), *arrays.values()):
                part = array.ravel().view(np.uint8)
                padded = np.pad(part, (0, -len(part) % 8)) if len(part) % 8 else part
                stream.write(padded.data)
                checksum += _checksum(padded.data)
            stream.seek(0)
            stream.write(_START.pack(checksum % 2**64, len(index)))
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _checksum(content: memoryview) -> int:
    """A plain sum finds lost blocks and changed bits. A CRC of a task's textures would take longer than the rest."""
    return int(np.frombuffer(content, "<u8").sum())


def _evict(needed: int) -> None:
    entries = []
    for file in folder().glob("*.arrays"):
        with contextlib.suppress(FileNotFoundError):  # another process was quicker
            entries.append((file.stat(), file))
    for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        needed += status.st_size
        if needed > MOST_BYTES:
            file.unlink(missing_ok=True)
