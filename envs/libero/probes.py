"""The LIBERO checks of `vla-rl doctor`. Each runs in its own process."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np

from vla_rl.config.recipe import config_from
from vla_rl.errors import MachineError
from vla_rl.suite import open_suite
from vla_rl.utils.checks import Finding

from ..graphics import check_test_frame
from . import benchmark, gl
from .assets import find_assets
from .names import check_names
from .suite import LiberoSuite
from .tasks import find_tasks

_RED_BALL = """
<mujoco><worldbody>
  <camera name="eye" pos="0 0 3"/>
  <body mocap="true"><geom size="1" rgba="1 0 0 1" group="1"/></body>
</worldbody></mujoco>
"""


def render_frame() -> Finding:
    """With the envs' own context and camera."""
    gl.check_library()
    gl.create_context().free()  # first, since importing mujoco would hide a failure behind another
    [frame] = next(moving_ball())
    can_use_gpu = gl.backend() == "egl" and not gl.software_requested()
    return check_test_frame(frame / np.float32(255), gl.renderer_name(), can_use_gpu)


def moving_ball() -> Iterator[list[np.ndarray]]:
    """Loads a scene that needs no assets. The iterator renders its one camera, and then moves the ball."""
    import mujoco

    from .cameras import Cameras

    model = mujoco.MjModel.from_xml_string(_RED_BALL)
    data, cameras = mujoco.MjData(model), Cameras(model, ["eye"])

    def frames() -> Iterator[list[np.ndarray]]:
        while True:
            mujoco.mj_forward(model, data)
            cameras.capture(data)
            yield [cameras.render("eye")]
            data.mocap_pos[0, 0] += 0.02

    return frames()


def check_own_tasks(settings: dict[str, Any]) -> Finding:
    """Through the suite, since a user's own may register more objects and predicates."""
    suite = cast(LiberoSuite, open_suite(config_from({f"env.{key}": value for key, value in settings.items()}).env))
    for task in find_tasks(suite.name, suite.settings.bddl):
        check_names(task, Path())
    return Finding("ok", "LIBERO knows every name in the BDDL files.")


def check_installation() -> Finding:
    benchmark.package_folder()
    try:
        benchmark.check_mujoco(False, "env.allow_other_mujoco=true")
    except MachineError as error:  # a wrong version is a failure, unlike a missing package
        return Finding("failed", str(error))
    assets = find_assets(download=False)
    return Finding("ok", f"hf-libero {version('hf-libero')} on MuJoCo {version('mujoco')}, with assets in {assets}.")
