"""A full disk should delay a run, and not end it."""

import time
from collections.abc import Callable
from typing import TypeVar

from vla_rl.errors import RunError
from vla_rl.utils import console

T = TypeVar("T")
_RETRY_SECONDS = 2


def retry(what: str, write: Callable[[], T], timeout: float) -> T:
    """For a write that cannot be postponed. `what` completes the message "Cannot ..."."""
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
