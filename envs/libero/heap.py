"""Keeps an env actor small and fast as it changes tasks, each of which passes hundreds of MiB through the heap."""

import contextlib
import ctypes
import functools
import gc


@functools.cache
def freeze_once() -> None:
    """Call it when the libraries are loaded. Garbage collection would scan them for 0.15 s per change of task."""
    gc.freeze()


def trim() -> None:
    """Returns freed memory to the system, which lowers an actor's peak by 0.15 GiB."""
    with contextlib.suppress(AttributeError):  # the C library is not glibc
        ctypes.CDLL(None).malloc_trim(0)
