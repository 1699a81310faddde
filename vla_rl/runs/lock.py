"""Only one job at a time may use a run folder. Readers can see whether one does, without writing anything."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from vla_rl.errors import MachineError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # Lustre without its flock option, for one
_LOCK = ".lock"
_READER_WAITS = 500  # of 10 ms


class FolderInUse(MachineError):
    pass


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """The kernel releases the lock when its holder dies, however that happens."""
    file = folder / _LOCK
    with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as lock:  # noqa: PTH123
        holder = lock.read(200).decode(errors="replace").strip()
        in_use = f"output_dir={folder} is in use by another run ({holder or 'just starting'}). Choose another"
        try:
            _acquire(lock)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise FolderInUse(f"{in_use}, or stop that run first.") from None
            if holder:
                fix = f"This file system has no locks: if that run is dead, remove {file}."
                raise FolderInUse(f"{in_use}. {fix}") from None
        lock.truncate(0)
        os.pwrite(lock.fileno(), f"pid {os.getpid()} on {socket.gethostname()}\n".encode(), 0)
        try:
            yield
        finally:
            lock.truncate(0)


def is_in_use(folder: Path) -> bool:
    """Whether a job holds the lock now. Asking does not make a starting job fail."""
    try:
        with open(os.open(folder / _LOCK, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as lock:  # noqa: PTH123
            if not lock.read(1):
                return False
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the name may be that of a job that was killed
    except OSError as error:
        return isinstance(error, BlockingIOError) or error.errno in _NO_LOCKS
    return False


def _acquire(lock: BinaryIO) -> None:
    """Waits for `is_in_use`, which shares the lock for a moment, and never for another job."""
    for _ in range(_READER_WAITS):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # fails if a job holds it
        fcntl.flock(lock, fcntl.LOCK_UN)
        time.sleep(0.01)
    return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
