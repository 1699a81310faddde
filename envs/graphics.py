"""What simulators that draw with Mesa share."""

import contextlib
import importlib
import os
import sys

import numpy as np

from vla_rl.suite import GPU_UUID_VARIABLE
from vla_rl.utils.checks import Finding


def in_env_actor() -> bool:
    return GPU_UUID_VARIABLE in os.environ


def frame_drawn(frame: np.ndarray, device: str, can_use_gpu: bool = True) -> Finding:
    """Judges a probe's picture, from 0 to 1, of something red in front of a grey or black ground."""

    def is_red(pixel: np.ndarray) -> bool:
        return bool(pixel[0] > max(pixel[1:3]) + 0.1)

    if not is_red(frame[len(frame) // 2, frame.shape[1] // 2]) or is_red(frame[0, 0]):
        return Finding("failed", f"{device} drew a frame that does not show the scene.")
    warning = gpu_unused(device) if can_use_gpu and os.environ.get(GPU_UUID_VARIABLE) else None
    return warning or Finding("ok", f"Drew a frame on {device}.")


def gpu_unused(device: str) -> Finding | None:
    """A warning if a simulator that should use the GPU has got a software renderer."""
    if not any(name in device for name in ("llvmpipe", "softpipe")):
        return None
    return Finding(
        "warning",
        f"The simulator renders on the CPU ({device}), although there is a GPU.",
        "Install NVIDIA's graphics driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=all.",
    )


def make_room_for_a_model() -> None:
    """Outside an env actor a model may follow, and importing triton after Mesa is a segmentation fault."""
    if not in_env_actor() and "OpenGL.osmesa" not in sys.modules:  # with OSMesa loaded, it is too late
        with contextlib.suppress(ImportError):
            importlib.import_module("triton")
