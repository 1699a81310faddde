"""The RoboTwin checks of `vla-rl doctor`. Each runs in its own process."""

from importlib.metadata import version
from typing import Any

from vla_rl.errors import MachineError, require_extra
from vla_rl.machine.gpus import count_gpus
from vla_rl.utils.checks import Finding

from ..graphics import check_test_frame
from .checkout import Checkout
from .vulkan import require_sapien


def make_scene() -> Finding:
    """Finds the device and renders nothing, since a first frame takes ten seconds or more on the CPU."""
    return Finding("ok", f"SAPIEN made a scene on {_scene().render_system.device.name}.")


def render_frame(shader: str | None) -> Finding:
    require_extra("sapien", "robotwin")
    import sapien

    sapien.render.set_camera_shader_dir(shader or ("rt" if count_gpus() else "default"))
    sapien.render.set_ray_tracing_denoiser("oidn")  # as RoboTwin does
    scene = _scene()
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


def _scene() -> Any:
    import sapien

    try:
        return sapien.Scene()
    except RuntimeError as error:
        raise MachineError(f"SAPIEN cannot make a scene ({error}).") from None
