"""LIBERO's cameras, with the moment of a picture apart from the cost of drawing it."""

import atexit
import functools
from collections.abc import Sequence

import mujoco
import numpy as np

from . import gl

SIZE = 256


class Cameras:
    def __init__(self, model: mujoco.MjModel, names: Sequence[str]) -> None:
        self._model = model
        self._gl = gl.create_context()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # collision shapes
        self._views = {name: (_fixed_camera(model, name), mujoco.MjvScene(model, maxgeom=1000)) for name in names}
        # Runs before EGL's own exit handler, after which freeing a context prints tracebacks.
        self._close_at_exit = functools.partial(Cameras.close, self)
        atexit.register(self._close_at_exit)

    def capture(self, data: mujoco.MjData) -> None:
        """Notes where everything is. This is thousands of times cheaper than drawing."""
        for camera, scene in self._views.values():
            mujoco.mjv_updateScene(self._model, data, self._options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene)

    def draw(self, name: str) -> np.ndarray:
        """The last capture, turned by 180 degrees as OpenVLA's training data was."""
        self._gl.make_current()
        viewport, pixels = mujoco.MjrRect(0, 0, SIZE, SIZE), np.empty((SIZE, SIZE, 3), np.uint8)
        mujoco.mjr_render(viewport, self._views[name][1], self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1, ::-1].copy()

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        if self._views:
            self._views = {}
            self._gl.make_current()
            self._context.free()
            self._gl.free()


def _fixed_camera(model: mujoco.MjModel, name: str) -> mujoco.MjvCamera:
    camera = mujoco.MjvCamera()
    camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
    return camera
