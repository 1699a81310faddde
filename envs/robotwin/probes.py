"""The checks of RoboTwin's installation and renderer. Each runs in its own process."""

from importlib.metadata import version

from vla_rl.errors import require_extra
from vla_rl.machine.gpus import count_gpus
from vla_rl.utils.checks import Check, Finding

from .. import vulkan
from ..graphics import check_test_frame
from .checkout import Checkout

_DENOISER_FIX = (
    "Ray-traced frames would not be denoised. SAPIEN bundles Open Image Denoise 2.0.1, which does not support "
    "Blackwell GPUs such as the RTX 5090. Replace it with 2.3.3, as docs/robotwin.md shows. Or set env.shader=default, "
    "which needs no denoiser, but whose scores are not comparable with published ones."
)
INSTALLATION_CHECK = Check(
    "robotwin", f"{__name__}:check_installation", "Get RoboTwin's assets with its _download_assets.sh."
)


def require_sapien() -> None:
    require_extra("sapien", "robotwin")
    require_extra("toppra", "robotwin")


def frame_check(shader: str | None) -> Check:
    """Without a shader, it takes the default of a job on this machine."""
    alarms = dict.fromkeys(("OIDN Error", "Failed to initialize denoiser", "Failed to denoise"), _DENOISER_FIX)
    return Check("vulkan", f"{__name__}:render_frame", vulkan.FIX, (shader,), deadline=300, renders=True, alarms=alarms)


def render_frame(shader: str | None) -> Finding:
    require_extra("sapien", "robotwin")
    import sapien

    sapien.render.set_camera_shader_dir(shader or ("rt" if count_gpus() else "default"))
    sapien.render.set_ray_tracing_denoiser("oidn")  # as RoboTwin does
    scene = vulkan.new_scene()
    scene.set_ambient_light([0.5, 0.5, 0.5])
    builder = scene.create_actor_builder()
    builder.add_box_visual(half_size=[0.5] * 3, material=[1, 0, 0])
    builder.build_kinematic().set_pose(sapien.Pose([2, 0, 0]))
    camera = scene.add_camera("eye", width=64, height=64, fovy=1.0, near=0.1, far=10)
    scene.update_render()
    camera.take_picture()
    return check_test_frame(camera.get_picture("Color"), scene.render_system.device.name)


def check_installation() -> Finding:
    require_sapien()
    root = Checkout.find().root
    if missing := [name for name in ("objects", "embodiments") if not (root / "assets" / name).is_dir()]:
        return Finding("failed", f"{root}/assets lacks {', '.join(missing)}.")
    return Finding("ok", f"SAPIEN {version('sapien')} and toppra {version('toppra')}, with assets in {root}.")
