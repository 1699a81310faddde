"""LIBERO's cameras. Capturing a scene is cheap, and is separate from rendering it, which is slow."""

import atexit
import copy
import functools
import threading
from collections.abc import Sequence

import mujoco
import numpy as np

from ..graphics import in_env_actor
from . import gl, heap
from .benchmark import FRAME_SIZE as SIZE
from .meshes import Meshes
from .models import Visuals
from .opengl import GL
from .projection import Projection
from .redraw import LastFrame, Scissor
from .textures import Textures

_EFFECTS = [int(mujoco.mjtRndFlag.mjRND_REFLECTION), int(mujoco.mjtRndFlag.mjRND_SHADOW)]
_NO_PERTURBATION = mujoco.MjvPerturb()
_spare = threading.local()  # an actor's last GL context, which belongs to the thread that used it


class _Device:
    """A GL context and its textures."""

    def __init__(self) -> None:
        self.gl = gl.create_context()
        self.textures = Textures()
        self.plain_buffer = _buffer_without_multisampling()
        self.is_software = b"llvmpipe" in GL.glGetString(GL.GL_RENDERER)
        atexit.register(self.gl.free)  # before EGL's own exit handler, after which it prints tracebacks

    def release(self) -> None:
        """An env actor keeps the context for its next task. Any other process frees the memory."""
        if in_env_actor() and not hasattr(_spare, "device"):
            _spare.device = self
        else:
            self.textures.keep_only({})
            atexit.unregister(self.gl.free)
            self.gl.free()


class Cameras:
    def __init__(
        self, model: mujoco.MjModel, names: Sequence[str], visuals: Visuals | None = None, size: int = SIZE
    ) -> None:
        """`visuals` holds the meshes and textures for which the model has only placeholders."""
        visuals = visuals or Visuals({}, {})
        self._model, self._size, self._casts_shadows = model, size, model.light_castshadow.any()
        self._device: _Device = vars(_spare).pop("device", None) or _Device()
        self._device.gl.make_current()
        self._device.textures.keep_only(visuals.textures)
        heap.trim()
        minimal = copy.copy(model)
        minimal.vis.global_.offwidth = minimal.vis.global_.offheight = max(size, SIZE)
        minimal.vis.quality.shadowsize *= self._casts_shadows
        self._context = mujoco.MjrContext(minimal, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._meshes = Meshes(model, visuals.meshes, self._context)
        self._culls_triangles = self._device.is_software and bool(visuals.meshes)
        self._poses = np.zeros((model.ngeom, 3, 4))
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # collision shapes
        self._views = {name: (_fixed_camera(model, name), mujoco.MjvScene(model, maxgeom=1000)) for name in names}
        self._scissor = Scissor(self._context) if self._culls_triangles and not self._casts_shadows else None
        self._last_frames: dict[object, LastFrame] = {}
        if self._scissor:
            for _, scene in self._views.values():
                self._scissor.put_first_in(scene)
        self._close_at_exit = functools.partial(Cameras.close, self)
        atexit.register(self._close_at_exit)
        self._device.textures.attach(visuals.textures, self._context)

    def capture(self, data: mujoco.MjData) -> None:
        """Saves the poses for `render`. This is hundreds of times cheaper than rendering."""
        self._poses[..., :3], self._poses[..., 3] = data.geom_xmat.reshape(-1, 3, 3), data.geom_xpos
        for camera, scene in self._views.values():
            # As `mjv_updateScene`, which would remove the scissor's geom.
            scene.ngeom = 1 if self._scissor else 0
            mujoco.mjv_addGeoms(self._model, data, self._options, _NO_PERTURBATION, mujoco.mjtCatBit.mjCAT_ALL, scene)
            mujoco.mjv_updateCamera(self._model, data, camera, scene)
            mujoco.mjv_makeLights(self._model, data, scene)

    def forget_frames(self) -> None:
        """The next frames are rendered whole, so they show any change to the model's materials."""
        self._last_frames.clear()

    def render(self, name: str, fast_size: int | None = None) -> np.ndarray:
        """The last capture, rotated by 180 degrees as OpenVLA's training data was.

        With `fast_size` it has that size, one sample per pixel instead of four, and no reflections or shadows.
        """
        self._device.gl.make_current()
        scene, exact, side = self._views[name][1], fast_size is None, fast_size or self._size
        scene.flags[_EFFECTS] = exact
        if not exact:
            GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, self._device.plain_buffer)
        view, projection = (name, side, exact), Projection(scene, side)
        if self._culls_triangles and not (exact and self._casts_shadows):
            self._meshes.show_covering(view, projection, self._poses, exact)
        else:
            self._meshes.show_all()
        if self._scissor is None:
            return self._render_pixels(scene, side, exact)[::-1, ::-1].copy()
        last = self._last_frames.pop(view, None) or LastFrame(self._model, side)
        changed = last.advance(scene, projection)
        self._scissor.set(*changed)
        last.pixels[changed] = self._render_pixels(scene, side, exact)[changed]
        self._last_frames[view] = last  # only now, since an error above would leave its pixels out of date
        return last.pixels[::-1, ::-1].copy()

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        if self._views:
            self._views = {}
            self._device.gl.make_current()
            self._meshes.close()
            if self._scissor:
                self._scissor.close()
            self._device.textures.detach(self._context)
            self._context.free()
            self._device.release()

    def _render_pixels(self, scene: mujoco.MjvScene, side: int, exact: bool) -> np.ndarray:
        """Bottom row first."""
        viewport, pixels = mujoco.MjrRect(0, 0, side, side), np.empty((side, side, 3), np.uint8)
        mujoco.mjr_render(viewport, scene, self._context)
        GL.glDisable(GL.GL_SCISSOR_TEST)
        if exact:
            mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        else:
            GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, self._device.plain_buffer)
            GL.glReadPixels(0, 0, side, side, GL.GL_RGB, GL.GL_UNSIGNED_BYTE, pixels)  # type: ignore[arg-type]
            mujoco.mjr_restoreBuffer(self._context)
        return pixels


def _buffer_without_multisampling() -> int:
    buffer = GL.glGenFramebuffers(1)
    GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, buffer)
    for role, layout in (GL.GL_COLOR_ATTACHMENT0, GL.GL_RGBA8), (GL.GL_DEPTH_ATTACHMENT, GL.GL_DEPTH_COMPONENT32F):
        storage = GL.glGenRenderbuffers(1)
        GL.glBindRenderbuffer(GL.GL_RENDERBUFFER, storage)
        GL.glRenderbufferStorage(GL.GL_RENDERBUFFER, layout, SIZE, SIZE)
        GL.glFramebufferRenderbuffer(GL.GL_FRAMEBUFFER, role, GL.GL_RENDERBUFFER, storage)
    return int(buffer)


def _fixed_camera(model: mujoco.MjModel, name: str) -> mujoco.MjvCamera:
    camera = mujoco.MjvCamera()
    camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
    return camera
