"""PyOpenGL's functions. It picks its platform as it is first imported, so MuJoCo's backend must come before."""

from . import gl

gl.import_backend()

from OpenGL import GL  # noqa: E402
from OpenGL.raw.GL.VERSION.GL_1_1 import glInterleavedArrays as raw_interleaved_arrays  # noqa: E402

__all__ = ["GL", "raw_interleaved_arrays"]
