"""Files on disk: the cache folder, hashes, and writes that survive a power cut or a full disk."""

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from vla_rl.errors import RunError
from vla_rl.utils import console

T = TypeVar("T")
_RETRY_SECONDS = 2


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_whole(file: Path, text: str) -> None:
    """Writes atomically: a reader finds the old content or the new, even after a power cut."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def retry(what: str, write: Callable[[], T], timeout: float) -> T:
    """A full disk should delay a run, and not end it. `what` completes the message "Cannot ..."."""
    began, pause = time.monotonic(), 0.0
    while True:
        try:
            return write()
        except OSError as error:
            if time.monotonic() - began >= timeout:
                raise RunError(f"Cannot {what}: {reason(error)}. Free some space, and run the command again.") from None
            if not pause:
                console.warn(f"Cannot {what}: {reason(error)}. Free some space: it is tried again for {timeout:g} s.")
        pause = min(pause + _RETRY_SECONDS, 60)
        time.sleep(min(pause, max(began + timeout - time.monotonic(), 0)))


def reason(error: OSError) -> str:
    return error.strerror or str(error)
