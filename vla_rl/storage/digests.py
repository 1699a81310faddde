"""Short digests of a user's files, so that a setting counts by their content and not by their path."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from vla_rl.storage.record import RUN_RECORD
from vla_rl.utils.disk import sha256_of
from vla_rl.utils.limits import GIB

PREFIX = "sha256:"
_MOST_FILES, _MOST_BYTES = 20_000, GIB


def digest_of(content: bytes) -> str:
    return PREFIX + hashlib.sha256(content).hexdigest()[:12]


def digest_path(path: Path) -> str:
    """Of a file, or of the files in a folder. After the first GiB, a file counts by its name and size.

    If the path cannot be read, the path itself is returned.
    """
    try:
        if path.is_file():
            return PREFIX + sha256_of(path)[:12]
        if not path.is_dir():
            return str(path)
        parts, total = [], 0
        for file in itertools.islice(_files_in(path), _MOST_FILES):
            total += (size := file.stat().st_size)
            parts.append((str(file.relative_to(path)), sha256_of(file) if total <= _MOST_BYTES else size))
    except OSError:
        return str(path)
    return digest_of(ascii(parts).encode())


def _files_in(folder: Path) -> Iterator[Path]:
    """In a fixed order. Hidden files, Python's caches and run folders change by themselves, and are left out."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__pycache__")) and not Path(parent, name, RUN_RECORD).exists()
        )
        yield from (file for name in sorted(names) if name[0] != "." and (file := Path(parent, name)).is_file())
