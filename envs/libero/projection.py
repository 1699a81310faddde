"""Projects points into a MuJoCo camera's frame, directly or reflected in the scene's mirror."""

from typing import NamedTuple

import mujoco
import numpy as np

_SQUARE = ((-1, -1), (-1, 1), (1, -1), (1, 1))


class Mirror(NamedTuple):
    plane: np.ndarray  # in the camera's space: the normal, and the camera's height above the plane
    window: np.ndarray  # the pixels that it may cover: left, right, bottom and top


class Projection:
    """The camera's space has the axes right, up and forward."""

    def __init__(self, scene: mujoco.MjvScene, side: int) -> None:
        camera = mujoco.mjv_averageCamera(*scene.camera)
        self._axes = np.array([np.cross(camera.forward, camera.up), camera.up, camera.forward], float)
        self._eye = camera.pos.copy()
        self.side, self.near, self.far = side, camera.frustum_near, camera.frustum_far
        self.focal = side / 2 * camera.frustum_near / camera.frustum_top  # in pixels
        self.whole_frame = np.array([0.0, side, 0, side])
        self.mirror = self._find_mirror(scene) if scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] else None

    def from_world(self, poses: np.ndarray) -> np.ndarray:
        """Poses of shape [..., 3, 4], in the camera's space."""
        poses = self._axes @ poses
        poses[..., 3] -= self._axes @ self._eye
        return poses

    def window(self, points: np.ndarray) -> np.ndarray:
        """Left, right, bottom and top of the pixels that a convex shape may cover, from its corners [..., n, 3]."""
        depth = points[..., 2:]
        pixels = self.focal * points[..., :2] / depth.clip(self.near) + self.side / 2
        window = np.stack([pixels.min(-2) - 1, pixels.max(-2) + 1], -1).reshape(*points.shape[:-2], 4)
        return np.where(depth.min(-2) > self.near, window.clip(0, self.side), self.whole_frame)

    def _find_mirror(self, scene: mujoco.MjvScene) -> Mirror | None:
        """MuJoCo renders the scene a second time in the first shiny box or plane."""
        for geom in scene.geoms[: scene.ngeom]:
            if geom.reflectance <= 0 or geom.rgba[3] < 0.995:
                continue
            is_box = geom.type == mujoco.mjtGeom.mjGEOM_BOX
            if not (is_box or geom.type == mujoco.mjtGeom.mjGEOM_PLANE):
                continue
            along, across, normal = (self._axes @ geom.mat).T
            middle = self._axes @ (geom.pos - self._eye) + is_box * geom.size[2] * normal
            if not is_box and middle @ normal > 0:
                continue  # from behind, a plane is glass
            corners = np.array([middle + i * geom.size[0] * along + j * geom.size[1] * across for i, j in _SQUARE])
            return Mirror(np.append(normal, -middle @ normal), self.window(corners) if is_box else self.whole_frame)
        return None
