"""SAPIEN renders with Vulkan, and without a driver it may crash the process that asks."""

import functools

from vla_rl.errors import MachineError, require_extra
from vla_rl.utils.checks import Check

_PROBES = f"{__package__}.probes"
_FIX = (
    "It needs libvulkan1 and a Vulkan driver: NVIDIA's (in a container, set NVIDIA_DRIVER_CAPABILITIES=all), or on the "
    "CPU, lavapipe from Mesa 25 or newer. See docs/robotwin.md."
)
_DENOISER_FIX = (
    "Ray-traced frames would not be denoised. SAPIEN bundles Open Image Denoise 2.0.1, which does not support "
    "Blackwell GPUs such as the RTX 5090. Replace it with 2.3.3, as docs/robotwin.md shows. Or set env.shader=default, "
    "which needs no denoiser, but whose scores are not comparable with published ones."
)
SCENE_CHECK = Check("vulkan", f"{_PROBES}:make_scene", _FIX)
INSTALLATION_CHECK = Check(
    "robotwin", f"{_PROBES}:check_installation", "Get RoboTwin's assets with its _download_assets.sh."
)


def frame_check(shader: str | None) -> Check:
    """Without a shader, it takes the one that a job here would."""
    return Check(
        "vulkan",
        f"{_PROBES}:render_frame",
        _FIX,
        (shader,),
        deadline=300,
        renders=True,
        alarms=dict.fromkeys(("OIDN Error", "Failed to initialize denoiser", "Failed to denoise"), _DENOISER_FIX),
    )


def require_sapien() -> None:
    require_extra("sapien", "robotwin")
    require_extra("toppra", "robotwin")


@functools.cache
def check_vulkan() -> None:
    require_sapien()
    if (finding := SCENE_CHECK.run()).status == "failed":
        raise MachineError(str(finding))
