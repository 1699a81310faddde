"""No child outlives its parent, even one that was killed outright."""

import ctypes
import multiprocessing
import os
import signal

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int | None = None) -> None:
    """Call it first in a child. The kernel then kills the child when the thread that started it ends.

    `parent` is the pid that started it, which a child of `multiprocessing` knows by itself.
    """
    if parent is None:
        starter = multiprocessing.parent_process()
        parent = starter.pid if starter else os.getppid()
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent:  # it died while this process was starting
        os.kill(os.getpid(), signal.SIGKILL)
