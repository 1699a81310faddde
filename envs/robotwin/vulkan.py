"""SAPIEN draws with Vulkan, and without a driver it may crash the process that asks."""

import functools
import subprocess
import sys

from vla_rl.errors import MachineError, require_extra


@functools.cache
def check_vulkan() -> None:
    require_extra("sapien", "robotwin")
    require_extra("toppra", "robotwin")
    probe = subprocess.run([sys.executable, "-c", "import sapien; sapien.Scene()"], capture_output=True, text=True)
    if probe.returncode:
        last_line = probe.stderr.strip().rpartition("\n")[2]
        raise MachineError(
            f"SAPIEN cannot make a scene ({last_line}). It needs libvulkan1 and a Vulkan driver: NVIDIA's (in a "
            "container, set NVIDIA_DRIVER_CAPABILITIES=all), or on the CPU, lavapipe from Mesa 25 or newer. "
            "See docs/robotwin.md."
        )
