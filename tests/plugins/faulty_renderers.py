"""LIBERO's test renderers, of which the second goes wrong as RENDERER_FAULT says."""

import ctypes
import os
import resource
import time
from pathlib import Path

from vla_rl.envs.libero import probes, renderers


def render(folder, index, *arguments):
    fault, frames = os.environ["RENDERER_FAULT"], probes.moving_ball()

    def faulty():
        if fault == "hang":
            Path(os.environ["HUNG_FILE"]).touch()
            time.sleep(600)
        if fault == "crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        for [frame] in frames:
            frame[7, 7, 0] ^= 32
            yield [frame]

    probes.moving_ball = lambda: faulty() if index == 1 else frames
    return renderers.render(folder, index, *arguments)
