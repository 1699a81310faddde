"""What simulators that draw with Mesa share."""

import contextlib
import importlib
import os

from vla_rl.suite import GPU_UUID_VARIABLE


def in_env_actor() -> bool:
    return GPU_UUID_VARIABLE in os.environ


def make_room_for_a_model() -> None:
    """Outside an env actor a model may follow, and importing triton after Mesa is a segmentation fault."""
    if not in_env_actor():
        with contextlib.suppress(ImportError):
            importlib.import_module("triton")
