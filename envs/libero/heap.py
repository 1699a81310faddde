"""The heap, through which some hundred megabytes pass whenever an actor changes its task."""

import contextlib
import ctypes
import functools
import gc
import os

from ..graphics import in_env_actor

_PR_SET_THP_DISABLE = 41


def environment() -> dict[str, str]:
    """Lets glibc ask for huge pages. The user's own tunables win."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))}


def allow_huge_pages(allowed: bool) -> None:
    """They bring the memory for textures several times sooner, but elsewhere they fill the holes in the heap."""
    if in_env_actor():
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (not allowed, 0, 0, 0)))


@functools.cache
def settle() -> None:
    """Once the libraries are loaded. Every few tasks, the collector would spend 0.2 s on searching their objects."""
    if in_env_actor():
        gc.freeze()


def trim() -> None:
    """Gives freed memory back to the system."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
