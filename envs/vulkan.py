"""SAPIEN, the engine of RoboTwin and ManiSkill, renders with Vulkan. Without a driver it may crash the process."""

import functools
import os
from typing import Any

from vla_rl.errors import MachineError
from vla_rl.utils.checks import Check, Finding

FIX = (
    "It needs libvulkan1 and a Vulkan driver: NVIDIA's (in a container, set NVIDIA_DRIVER_CAPABILITIES=all), or on the "
    "CPU, lavapipe from Mesa 25 or newer. See docs/robotwin.md or docs/maniskill.md."
)
SCENE_CHECK = Check("vulkan", f"{__name__}:make_scene", FIX)


def actor_environment() -> dict[str, str]:
    """Call it in the rank, where Ray has made only its own GPU visible. SAPIEN renders on a GPU that CUDA sees."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}


@functools.cache
def check_vulkan() -> None:
    if (finding := SCENE_CHECK.run()).status == "failed":
        raise MachineError(str(finding))


@functools.cache
def keep_renderer_alive() -> Any:
    """SAPIEN drops its compiled shaders with the last render object, and needs over 10 s on a CPU to compile them."""
    import sapien

    return sapien.render.RenderMaterial()


def make_scene() -> Finding:
    """Finds the device and renders nothing, since a first frame takes ten seconds or more on the CPU."""
    return Finding("ok", f"SAPIEN made a scene on {new_scene().render_system.device.name}.")


def new_scene() -> Any:
    import sapien

    try:
        return sapien.Scene()
    except RuntimeError as error:
        raise MachineError(f"SAPIEN cannot make a scene ({error}).") from None
