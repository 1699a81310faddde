"""Importing large libraries in less time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A quarter of the time of importing torch and transformers goes to searching their objects for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Together, these move every object to the oldest generation without looking at it.
            gc.freeze()
            gc.unfreeze()
            gc.enable()
