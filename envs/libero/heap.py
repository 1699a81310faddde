"""The heap, through which some hundred megabytes pass whenever an actor changes its task."""

import contextlib
import ctypes
import functools
import gc
import os


def environment() -> dict[str, str]:
    """With huge pages, the memory for a task's textures comes several times sooner. The user's own tunables win."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))}


@functools.cache
def settle() -> None:
    """Once the libraries are loaded. Every few tasks, the collector would spend 0.2 s on searching their objects."""
    gc.freeze()


def trim() -> None:
    """Gives freed memory back to the system."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
