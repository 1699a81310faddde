"""A task's MuJoCo model, in three parts that are cached separately: the physics, the meshes and the textures.

Nearly all of a compiled model is visual data that many tasks share. So the simulated model has placeholders for its
textures, and for the meshes that never collide. Its physics is identical to that of the full model.
"""

import copy
import ctypes
import functools
import hashlib
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import mujoco
import numpy as np

from vla_rl.utils.limits import MIB, refuse_lfs_pointer

from .benchmark import MUJOCO_VERSION, mujoco_library
from .cache import Arrays, cached

_TETRAHEDRON = {"vertex": "0 0 0 1 0 0 0 1 0 0 0 1", "face": "0 2 1 0 1 3 0 3 2 1 2 3", "texcoord": "0 0 " * 4}
_ONE_PIXEL = {"builtin": "flat", "width": "1", "height": "1"}
_SET_BY_MESHES = ("geom_pos", "geom_quat", "geom_size", "geom_rbound", "geom_aabb", "geom_sameframe")
_MUJOCO_CACHE_BYTES = 500 * MIB  # its default


class Mesh(NamedTuple):
    points: np.ndarray  # [points, 3], without duplicates
    faces: np.ndarray  # [faces, 3], into the points
    corners: np.ndarray  # [faces, 3, 8 or 6]: the texture coordinates if there are any, the normal, the position


@dataclass(frozen=True)
class Source:
    """The XML of a model or of one asset, and all else that decides what MuJoCo makes of it."""

    xml: str
    stamps: tuple[tuple[int, int, int], ...]  # each file's size and times; `cp -p` and `tar` keep all but the last

    @property
    def key(self) -> tuple[object, ...]:
        return (mujoco.__version__, platform.machine(), self.xml, *self.stamps)


class Visuals(NamedTuple):
    meshes: dict[int, Mesh]  # by their ids, and only those that are visible
    textures: dict[int, Source]


def load_model(xml: str) -> tuple[mujoco.MjModel, Visuals]:
    root = ElementTree.fromstring(xml)
    meshes, textures = ([_source(asset) for asset in root.findall(f"asset/{tag}")] for tag in ("mesh", "texture"))
    for texture in root.findall("asset/texture"):
        _replace(texture, _ONE_PIXEL)
    untextured = Source(ElementTree.tostring(root, "unicode"), tuple(s for mesh in meshes for s in mesh.stamps))
    whole = functools.cache(functools.partial(_compile, untextured.xml))
    binary = cached(untextured.key, lambda: _physics_only(root, whole()))["mjb"]
    model = mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": binary.tobytes()})

    visible = np.isin(model.geom_group, (1, 2))
    mesh_ids = set(model.geom_dataid[visible & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)].tolist())
    materials = np.concatenate([model.geom_matid[visible], model.site_matid])
    skies = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)
    texture_ids = {*model.mat_texid[materials[materials >= 0]].ravel().tolist(), *skies.tolist()} - {-1}
    visuals = Visuals({i: _load_mesh(meshes[i], whole, i) for i in mesh_ids}, {i: textures[i] for i in texture_ids})
    return model, visuals


def to_binary(model: mujoco.MjModel) -> np.ndarray:
    binary = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, binary)
    return binary


def texture_faces(texture: Source) -> np.ndarray:
    """[1 or 6, height, width, channels], as MuJoCo reads the file."""
    model = _compile(texture.xml)
    width, height = model.tex_width[0], model.tex_height[0]
    if model.tex_type[0] == mujoco.mjtTexture.mjTEXTURE_2D:
        return model.tex_data.reshape(1, height, width, -1)
    return np.broadcast_to(model.tex_data.reshape(-1, width, width, 3), (6, width, width, 3))


def _source(asset: ElementTree.Element) -> Source:
    """Without its name, so that two bowls share it."""
    stamps = []
    for file in (Path(value) for name, value in asset.items() if name.startswith("file")):
        refuse_lfs_pointer(file)  # MuJoCo would blame the file's format
        status = file.stat()
        stamps.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    alone = ElementTree.tostring(ElementTree.Element(asset.tag, asset.attrib | {"name": "asset"}), "unicode")
    return Source(f"<mujoco><asset>{alone}</asset></mujoco>", tuple(stamps))


def _replace(asset: ElementTree.Element, placeholder: dict[str, str]) -> None:
    asset.attrib = {name: value for name, value in asset.items() if name in ("name", "type")} | placeholder


def _physics_only(root: ElementTree.Element, whole: mujoco.MjModel) -> Arrays:
    physical = ((whole.geom_contype | whole.geom_conaffinity) != 0) | (whole.geom_group == 0)  # group 0 has the mass
    needed = whole.geom_dataid[physical & (whole.geom_type == mujoco.mjtGeom.mjGEOM_MESH)]
    root = copy.deepcopy(root)
    for index, mesh in enumerate(root.findall("asset/mesh")):
        if index not in needed:
            _replace(mesh, _TETRAHEDRON)
    model = _compile(ElementTree.tostring(root, "unicode"))
    for name in _SET_BY_MESHES:
        getattr(model, name)[:] = getattr(whole, name)
    for name in ("extent", "center", "meansize"):
        setattr(model.stat, name, getattr(whole.stat, name))
    model.mesh_texcoordadr[whole.mesh_texcoordadr < 0] = -1
    return {"mjb": to_binary(model)}


def _load_mesh(source: Source, whole: Callable[[], mujoco.MjModel], index: int) -> Mesh:
    arrays = cached(source.key, lambda: _mesh_of(whole(), index)._asdict())
    return Mesh(**{name: array.copy() for name, array in arrays.items()})


def _mesh_of(model: mujoco.MjModel, index: int) -> Mesh:
    """The numbers that `mjr_uploadMesh` would give to OpenGL."""
    faces = slice(model.mesh_faceadr[index], model.mesh_faceadr[index] + model.mesh_facenum[index])
    positions = model.mesh_vert[model.mesh_face[faces] + model.mesh_vertadr[index]]
    normals = model.mesh_normal[model.mesh_facenormal[faces] + model.mesh_normaladr[index]]
    if (start := model.mesh_texcoordadr[index]) >= 0:
        columns = [model.mesh_texcoord[model.mesh_facetexcoord[faces] + start], normals, positions]
    else:  # sharp edges stay sharp
        flat = np.cross(positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0])[:, None]
        length = np.sqrt((flat * flat).sum(-1, keepdims=True))
        flat = np.where(length < 1e-10, np.array([0, 0, 1], np.float32), flat * (1 / length.clip(1e-10)))
        columns = [np.where((normals * flat).sum(-1, keepdims=True).astype(float) < 0.8, flat, normals), positions]
    points, order = np.unique(positions.reshape(-1, 3).view("V12"), return_inverse=True)
    return Mesh(points.view(np.float32).reshape(-1, 3), order.reshape(-1, 3).astype(np.uint32), np.dstack(columns))


def _compile(xml: str) -> mujoco.MjModel:
    """Disables MuJoCo's asset cache if possible. It would keep 0.5 GiB in each env actor for the whole run."""
    resize = _cache_resizer()
    resize(0)
    try:
        return mujoco.MjModel.from_xml_string(*_named_by_content(xml))
    finally:
        resize(_MUJOCO_CACHE_BYTES)


def _named_by_content(xml: str) -> tuple[str, dict[str, bytes]]:
    """The XML and its assets. Under a file's own name, MuJoCo's cache would miss a change within the same second."""
    root, assets = ElementTree.fromstring(xml), {}
    for asset in root.findall("asset/*"):
        for attribute in [name for name in asset.attrib if name.startswith("file")]:
            file = Path(asset.attrib[attribute])
            content = file.read_bytes()
            name = hashlib.sha256(content).hexdigest() + file.suffix
            asset.attrib |= {"name": asset.get("name", file.stem), attribute: name}
            assets[name] = content
    return ElementTree.tostring(root, "unicode"), assets


def _cache_resizer() -> Callable[[int], None]:
    """Python has no binding for this. Shrinking a cache that is in use crashes, and only its raw fields show that."""
    if mujoco.__version__ == MUJOCO_VERSION:
        library = ctypes.CDLL(mujoco_library())
        library.mj_globalCache.restype = ctypes.POINTER(ctypes.c_size_t)
        cache = library.mj_globalCache()
        words = cache[:10]  # a mutex, the count of insertions, the size, the limit
        if (0, 0, _MUJOCO_CACHE_BYTES) in zip(words, words[1:], words[2:], strict=False):
            return lambda size: library.mj_setCacheSize(cache, ctypes.c_size_t(size))
    return lambda size: None
