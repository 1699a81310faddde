"""numpy's own BLAS. numba calls scipy's, which is another build and may round differently."""

import ctypes
import functools
import importlib

import numpy as np

_GEMV_NAMES = ("scipy_cblas_dgemv64_", "cblas_dgemv64_", "cblas_dgemv")  # in numpy 2's wheels, numpy 1's, and conda's


@functools.cache
def numpys_gemv() -> int | None:
    """The address of its matrix-vector product, or None for a build of numpy that is not known here."""
    core = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    library = ctypes.CDLL(importlib.import_module(f"{core}._multiarray_umath").__file__)
    for name in _GEMV_NAMES:
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return None
