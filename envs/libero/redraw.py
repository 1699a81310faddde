"""Most of a fixed camera's frame does not change, so a software renderer renders only the rectangle that did."""

import itertools
from typing import NamedTuple

import mujoco
import numpy as np

from .opengl import GL
from .projection import Projection

_CUBE = np.array(list(itertools.product((-1, 1), repeat=3)))
_SCISSOR_MARGIN = 2  # pixels that are rendered and not used, since the scissor's edge may cut through a pixel's samples
_GEOM = int(mujoco.mjtObj.mjOBJ_GEOM)


class _Shape(NamedTuple):
    """A visible item of the scene, with the float32 numbers that OpenGL gets."""

    geom: int | None  # in the model; None for a site
    position: bytes
    rotation: bytes
    material: tuple[object, ...]


class Scissor:
    """`mjr_render` turns the scissor test off after clearing, so the scene's first geom turns it on again.

    That geom is a height field, for which MuJoCo only calls a display list.
    """

    def __init__(self, context: mujoco.MjrContext) -> None:
        self._display_list = int(GL.glGenLists(1))
        self._field = self._display_list - context.baseHField

    def put_first_in(self, scene: mujoco.MjvScene) -> None:
        size, place, rotation, colour = np.ones(3), np.zeros(3), np.eye(3).ravel(), np.ones(4, np.float32)
        mujoco.mjv_initGeom(scene.geoms[0], mujoco.mjtGeom.mjGEOM_HFIELD, size, place, rotation, colour)
        scene.geoms[0].dataid = self._field

    def set(self, rows: slice, columns: slice) -> None:
        """For the next `mjr_render`, which leaves the scissor test on."""
        left, bottom = columns.start - _SCISSOR_MARGIN, rows.start - _SCISSOR_MARGIN
        GL.glNewList(self._display_list, GL.GL_COMPILE)
        GL.glScissor(left, bottom, columns.stop + _SCISSOR_MARGIN - left, rows.stop + _SCISSOR_MARGIN - bottom)
        GL.glEnable(GL.GL_SCISSOR_TEST)
        GL.glEndList()

    def close(self) -> None:
        GL.glDeleteLists(self._display_list, 1)


class LastFrame:
    """One camera's last frame, and the scene that it shows. The scene must cast no shadows."""

    def __init__(self, model: mujoco.MjModel, side: int) -> None:
        self.pixels = np.empty((side, side, 3), np.uint8)  # bottom row first
        self._corners = model.geom_aabb[:, None, :3] + _CUBE * model.geom_aabb[:, None, 3:]
        self._camera_and_lights = b""
        self._shapes: set[_Shape] = set()

    def advance(self, scene: mujoco.MjvScene, projection: Projection) -> tuple[slice, slice]:
        """The rows and columns in which this scene may differ from the last. The caller must update `pixels` there."""
        camera_and_lights, shapes = _camera_and_lights(scene), _shapes(scene)
        changed, all_changed = shapes ^ self._shapes, camera_and_lights != self._camera_and_lights
        self._camera_and_lights, self._shapes = camera_and_lights, shapes
        if all_changed or any(shape.geom is None for shape in changed):
            return slice(0, projection.side), slice(0, projection.side)
        windows = self._windows(list(changed), projection)
        windows = windows[(windows[:, 0] < windows[:, 1]) & (windows[:, 2] < windows[:, 3])]
        if not len(windows):
            return slice(0, 0), slice(0, 0)
        low, high = np.floor(windows.min(0)).astype(int).tolist(), np.ceil(windows.max(0)).astype(int).tolist()
        return slice(low[2], high[3]), slice(low[0], high[1])

    def _windows(self, shapes: list[_Shape], projection: Projection) -> np.ndarray:
        """Of each shape's bounding box, and of its reflection."""
        positions = np.frombuffer(b"".join(shape.position for shape in shapes), np.float32).reshape(-1, 3, 1)
        rotations = np.frombuffer(b"".join(shape.rotation for shape in shapes), np.float32).reshape(-1, 3, 3)
        poses = projection.from_world(np.concatenate([rotations, positions], -1))
        corners = self._corners[[shape.geom for shape in shapes]] @ poses[..., :3].swapaxes(1, 2) + poses[:, None, :, 3]
        windows = projection.window(corners)
        if projection.mirror is None:
            return windows
        plane, (left, right, bottom, top) = projection.mirror
        reflected = corners - 2 * (corners @ plane[:3] + plane[3])[..., None] * plane[:3]
        in_mirror = projection.window(reflected).clip([left, left, bottom, bottom], [right, right, top, top])
        return np.concatenate([windows, in_mirror])


def _camera_and_lights(scene: mujoco.MjvScene) -> bytes:
    camera = mujoco.mjv_averageCamera(*scene.camera)
    numbers = [camera.pos, camera.forward, camera.up, [camera.frustum_top, camera.frustum_near, camera.frustum_far]]
    for light in scene.lights[: scene.nlight]:
        numbers += [light.pos, light.dir, light.ambient, light.diffuse, light.specular]
    return np.concatenate(numbers).tobytes()


def _shapes(scene: mujoco.MjvScene) -> set[_Shape]:
    """robosuite hides its sites with a negative alpha, and they then change no pixel."""
    return {
        _Shape(
            geom.objid if geom.objtype == _GEOM else None,
            geom.pos.tobytes(),
            geom.mat.tobytes(),
            (geom.rgba.tobytes(), geom.matid),
        )
        for geom in scene.geoms[: scene.ngeom]
        if geom.rgba[3] > 0
    }
