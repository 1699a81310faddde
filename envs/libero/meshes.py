"""The meshes that `mjr_render` renders. Software rendering is slow per triangle, so it gets only the visible ones."""

from dataclasses import dataclass

import mujoco
import numpy as np

from .models import Mesh
from .opengl import GL, raw_interleaved_arrays
from .projection import Projection

_FEW_FACES = 350  # a mesh this small is cheaper to render than to cull
_STILL = 1e-6  # the change in a pose that `coverage` allows for
_NO_MIRROR = np.zeros(4)


@dataclass
class _Choice:
    """The triangles that one camera needs: a display list for each mesh, and the poses that they were chosen for."""

    settings: bytes
    poses: np.ndarray
    first_list: int


class Meshes:
    """MuJoCo calls a display list for each mesh, and this class fills those lists."""

    def __init__(self, model: mujoco.MjModel, meshes: dict[int, Mesh], context: mujoco.MjrContext) -> None:
        self._meshes, self._first_list = meshes, context.baseMesh
        self._mesh_count = model.nmesh
        self._mesh_of_geom = np.where(model.geom_type == mujoco.mjtGeom.mjGEOM_MESH, model.geom_dataid, -1)
        self._geoms = {index: np.flatnonzero(self._mesh_of_geom == index).tolist() for index in meshes}
        self._uploaded: set[int] = set()
        self._called: dict[int, int] = {}
        self._choices: dict[object, _Choice] = {}

    def show_all(self) -> None:
        for index in self._meshes:
            self._call(index, self._whole(index))

    def show_covering(self, view: object, projection: Projection, poses: np.ndarray, exact: bool) -> None:
        """For the framebuffer that is bound. `poses` are those of all geoms, [geoms, 3, 4]."""
        from .coverage import mark_covering  # the doctor's test frame needs no numba

        poses, samples = projection.from_world(poses), _sample_positions()
        grid = 0.5 ** GL.glGetIntegerv(GL.GL_SUBPIXEL_BITS)
        lens = np.array([projection.focal, projection.side, projection.near, projection.far, grid])
        passes = [(_NO_MIRROR, projection.whole_frame), *filter(None, [projection.mirror])]
        settings = b"".join(part.tobytes() for part in (lens, samples, np.array(passes)))
        if view not in self._choices:
            self._choices[view] = _Choice(b"", poses.copy(), GL.glGenLists(self._mesh_count))
        choice = self._choices[view]
        moved = (np.abs(poses - choice.poses).max((1, 2)) > _STILL) | (settings != choice.settings)
        stale, choice.settings = set(self._mesh_of_geom[moved].tolist()), settings

        for index, mesh in self._meshes.items():
            if len(mesh.faces) <= _FEW_FACES:
                self._call(index, self._whole(index))
                continue
            if index in stale:
                keep, clipped = np.zeros(len(mesh.faces), bool), False
                for geom in self._geoms[index]:
                    pose = choice.poses[geom] = poses[geom]
                    for mirror, window in passes:
                        clipped |= mark_covering(mesh.points, mesh.faces, pose, lens, mirror, window, samples, keep)
                # Mesa culls differently in a batch of triangles that needs clipping, so batches must stay as they are.
                if clipped and exact:
                    _call_from(choice.first_list + index, self._whole(index))
                else:
                    _compile(choice.first_list + index, mesh.corners.compress(keep, axis=0))
            self._call(index, choice.first_list + index)

    def close(self) -> None:
        for choice in self._choices.values():
            GL.glDeleteLists(choice.first_list, self._mesh_count)

    def _whole(self, index: int) -> int:
        display_list = self._first_list + 2 * index + 1  # meant for the convex hull, which is never rendered
        if index not in self._uploaded:
            _compile(display_list, self._meshes[index].corners)
            self._uploaded.add(index)
        return display_list

    def _call(self, index: int, display_list: int) -> None:
        if self._called.get(index) != display_list:
            _call_from(self._first_list + 2 * index, display_list)
            self._called[index] = display_list


def _call_from(caller: int, called: int) -> None:
    GL.glNewList(caller, GL.GL_COMPILE)
    GL.glCallList(called)
    GL.glEndList()


def _compile(display_list: int, corners: np.ndarray) -> None:
    """The vertices are copied into the list, and nothing else renders from client arrays."""
    GL.glNewList(display_list, GL.GL_COMPILE)
    if len(corners):
        raw_interleaved_arrays(GL.GL_T2F_N3F_V3F if corners.shape[-1] == 8 else GL.GL_N3F_V3F, 0, corners)
        GL.glDrawArrays(GL.GL_TRIANGLES, 0, 3 * len(corners))
    GL.glEndList()


def _sample_positions() -> np.ndarray:
    count = int(GL.glGetIntegerv(GL.GL_SAMPLES))
    places = np.full((max(count, 1), 2), 0.5, np.float32)
    for sample in range(count):
        GL.glGetMultisamplefv(GL.GL_SAMPLE_POSITION, sample, places[sample])
    return places
