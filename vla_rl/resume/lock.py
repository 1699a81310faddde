"""One process at a time has a run folder."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from vla_rl.errors import MachineError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # Lustre without its flock option, for one


class FolderInUse(MachineError):
    pass


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """The kernel releases the lock when its holder dies, however that happens."""
    file = folder / ".lock"
    with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as lock:  # noqa: PTH123
        holder = lock.read(200).decode(errors="replace").strip()
        in_use = f"output_dir={folder} is in use by another run ({holder or 'just starting'}). Choose another"
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise FolderInUse(f"{in_use}, or stop that run first.") from None
            if holder:
                raise FolderInUse(
                    f"{in_use}. This file system has no locks: if that run is dead, remove {file}."
                ) from None
        lock.truncate(0)
        os.pwrite(lock.fileno(), f"pid {os.getpid()} on {socket.gethostname()}\n".encode(), 0)
        try:
            yield
        finally:
            lock.truncate(0)
