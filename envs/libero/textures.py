"""The textures of one GL context. They outlive a task, since the next one has many of the same."""

import mujoco
import numpy as np

from .cache import Arrays, cached
from .models import Source, texture_faces
from .opengl import GL

_CUBE_FACES = [GL.GL_TEXTURE_CUBE_MAP_POSITIVE_X + face for face in range(6)]


class Textures:
    def __init__(self) -> None:
        self._names: dict[Source, int] = {}

    def keep_only(self, sources: dict[int, Source]) -> None:
        for source in self._names.keys() - sources.values():
            GL.glDeleteTextures([self._names.pop(source)])

    def attach(self, sources: dict[int, Source], context: mujoco.MjrContext) -> None:
        """Replaces the context's placeholders with the real textures."""
        # While a texture is uploaded it is in memory twice, so the large ones go first.
        for index, source in sorted(sources.items(), key=lambda item: -sum(size for size, *_ in item[1].stamps)):
            placeholder = int(context.texture[index])
            if source in self._names:
                GL.glDeleteTextures([placeholder])
                context.texture[index] = self._names[source]
            else:  # the placeholder has MuJoCo's filters already
                _fill(placeholder, source, context.textureType[index] == mujoco.mjtTexture.mjTEXTURE_2D)
                self._names[source] = placeholder

    def detach(self, context: mujoco.MjrContext) -> None:
        """Before the context is freed, which would delete them."""
        context.texture[np.isin(context.texture, list(self._names.values()))] = 0


def _fill(name: int, source: Source, flat: bool) -> None:
    """Mesa takes one second to compute a task's mipmaps, so they are read back once and cached."""
    kind, targets = (GL.GL_TEXTURE_2D, [GL.GL_TEXTURE_2D]) if flat else (GL.GL_TEXTURE_CUBE_MAP, _CUBE_FACES)
    driver = [GL.glGetString(part).decode() for part in (GL.GL_RENDERER, GL.GL_VERSION)]
    levels = cached([source.key, driver], lambda: _mipmaps(source, kind, targets))
    GL.glBindTexture(kind, name)
    for level, faces in enumerate(levels.values()):
        _upload(targets, level, faces)


def _mipmaps(source: Source, kind: int, targets: list[int]) -> Arrays:
    scratch, faces = GL.glGenTextures(1), texture_faces(source)
    GL.glBindTexture(kind, scratch)
    _upload(targets, 0, faces)
    height, width = faces.shape[1:3]
    del faces
    GL.glGenerateMipmap(kind)
    levels = {}
    for level in range(max(height, width).bit_length()):
        # With alpha, as drivers store them, so that an upload is a plain copy.
        levels[str(level)] = np.empty((len(targets), max(height >> level, 1), max(width >> level, 1), 4), np.uint8)
        for target, face in zip(targets, levels[str(level)], strict=True):
            GL.glGetTexImage(target, level, GL.GL_RGBA, GL.GL_UNSIGNED_BYTE, face)
    GL.glDeleteTextures([scratch])
    return levels


def _upload(targets: list[int], level: int, faces: np.ndarray) -> None:
    _, height, width, channels = faces.shape
    layout = GL.GL_RGB if channels == 3 else GL.GL_RGBA
    for target, face in zip(targets, faces, strict=True):
        GL.glTexImage2D(target, level, layout, width, height, 0, layout, GL.GL_UNSIGNED_BYTE, face)
