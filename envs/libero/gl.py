"""A headless OpenGL context, on the right GPU."""

import atexit
import contextlib
import ctypes
import ctypes.util
import functools
import importlib
import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from vla_rl.errors import MachineError
from vla_rl.suite import GPU_UUID_VARIABLE
from vla_rl.utils.checks import Check

from ..graphics import import_triton_first

_SOFTWARE_VARIABLE = "VLA_RL_SOFTWARE_RENDERING"  # how env.software_rendering reaches the processes that render
_EGL_LIBRARY = "libEGL.so.1"
_EGL_EXTENSIONS = 0x3055
_EGL_DEVICE_UUID = 0x335C  # from EGL_EXT_device_persistent_id
_FIXES = {
    "egl": "apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libglib2.0-0 (in a GPU container, also set "
    "NVIDIA_DRIVER_CAPABILITIES=all), or install libosmesa6 and set MUJOCO_GL=osmesa. Without root, see "
    "docs/install.md",
    "osmesa": "apt-get install libosmesa6 libgl1 libglib2.0-0, or unset MUJOCO_GL to use EGL",
}


def backend() -> str:
    return "osmesa" if os.environ.get("MUJOCO_GL") == "osmesa" else "egl"


def software_requested() -> bool:
    return bool(os.environ.get(_SOFTWARE_VARIABLE))


def environment(name: str, software: bool = False) -> dict[str, str]:
    # Mesa's helper threads give the same pixels, and only compete with the other actors.
    return {"MUJOCO_GL": name, "PYOPENGL_PLATFORM": name, "LP_NUM_THREADS": "0", _SOFTWARE_VARIABLE: "1" * software}


def frame_check(name: str, software: bool = False) -> Check:
    variables = environment(name, software) | {GPU_UUID_VARIABLE: ""}
    return Check(name, f"{__package__}.probes:render_frame", f"Run: {_FIXES[name]}.", (), variables, renders=True)


def check_library() -> None:
    name = "OSMesa" if backend() == "osmesa" else "EGL"
    if ctypes.util.find_library(name) is None:
        raise MachineError(f"LIBERO renders with lib{name}, which is not installed. Run: {_FIXES[backend()]}.")


def import_backend() -> Any:
    with _explaining_failure():
        return importlib.import_module(f"mujoco.{backend()}")


def create_context() -> Any:
    import_triton_first()
    module = import_backend()
    with _explaining_failure():
        if backend() == "egl" and software_requested():
            _open_software_display()
        elif backend() == "egl" and os.environ.get(GPU_UUID_VARIABLE):
            _open_display_of(os.environ[GPU_UUID_VARIABLE])
        context = module.GLContext(640, 480)
        context.make_current()
    return context


def renderer_name() -> str:
    """Of the current context."""
    from .opengl import GL

    return str(GL.glGetString(GL.GL_RENDERER).decode())


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # PyOpenGL fails in many ways
        raise MachineError(f"Cannot render with {backend()} ({error}). Run: {_FIXES[backend()]}.") from error


def match_device(gpu_uuid: str, egl_uuids: Sequence[uuid.UUID | None]) -> int | None:
    """EGL numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES, but a GPU's UUID is the same in both."""
    wanted = uuid.UUID(gpu_uuid.removeprefix("GPU-"))
    return egl_uuids.index(wanted) if wanted in egl_uuids else None


@functools.cache
def _open_display_of(gpu_uuid: str) -> None:
    from mujoco import egl

    devices = egl.EGL.eglQueryDevicesEXT()
    index = match_device(gpu_uuid, [_device_uuid(device) for device in devices])
    if index is None:
        print(
            f"EGL does not list this rank's GPU ({gpu_uuid}), so LIBERO renders on EGL's first device, which may be "
            "the CPU. Install NVIDIA's graphics driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=all.",
            file=sys.stderr,
        )
        return
    _open_display(devices[index])


@functools.cache
def _open_software_display() -> None:
    from mujoco import egl

    for device in egl.EGL.eglQueryDevicesEXT():
        if b"EGL_MESA_device_software" in _device_extensions(device):
            _open_display(device)
            return
    raise LookupError("env.software_rendering=true needs Mesa, and EGL does not list its software device")


def _open_display(device: Any) -> None:
    """MuJoCo makes its contexts on this display from now on."""
    from mujoco import egl

    display = egl.EGL.eglGetPlatformDisplayEXT(egl.EGL.EGL_PLATFORM_DEVICE_EXT, device, None)
    egl.EGL.eglInitialize(display, None, None)
    atexit.register(egl.EGL.eglTerminate, display)
    egl.EGL_DISPLAY = display


def _device_extensions(device: Any) -> list[bytes]:
    query = _extension_function("eglQueryDeviceStringEXT", ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int32)
    return ((query and query(ctypes.cast(device, ctypes.c_void_p), _EGL_EXTENSIONS)) or b"").split()


def _device_uuid(device: Any) -> uuid.UUID | None:
    pointer, integer = ctypes.c_void_p, ctypes.c_int32
    query = _extension_function("eglQueryDeviceBinaryEXT", ctypes.c_uint, pointer, integer, integer, pointer, pointer)
    if query is None:
        return None
    value, size = ctypes.create_string_buffer(16), integer()
    found = query(ctypes.cast(device, pointer), _EGL_DEVICE_UUID, 16, value, ctypes.byref(size))
    ctypes.CDLL(_EGL_LIBRARY).eglGetError()  # clears the error of a device without a UUID, which PyOpenGL would raise
    return uuid.UUID(bytes=value.raw) if found else None


def _extension_function(name: str, result: Any, *arguments: Any) -> Any:
    """None if no driver has it."""
    library = ctypes.CDLL(_EGL_LIBRARY)
    library.eglGetProcAddress.restype = ctypes.c_void_p
    address = library.eglGetProcAddress(name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address) if address else None
