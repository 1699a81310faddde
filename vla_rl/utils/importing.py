"""Importing plugin files, and importing large libraries faster and without side effects."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from vla_rl.utils.disk import cache_home


def import_file(name: str, file: Path) -> ModuleType:
    """Imports a Python file as the module `name`, without changing `sys.path`."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A quarter of the time of importing torch and transformers goes to garbage collection."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Together, these move every object to the oldest generation without looking at it.
            gc.freeze()
            gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def hidden(module: str) -> Iterator[None]:
    """Makes `module` look uninstalled, for libraries that import it only if it is installed."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]


def import_matplotlib() -> None:
    """Imports it without letting it make a settings folder in the user's home."""
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "matplotlib"
    if "matplotlib" in sys.modules or "MPLCONFIGDIR" in os.environ or settings.exists():
        return
    os.environ["MPLCONFIGDIR"] = str(cache_home() / "matplotlib")
    try:
        import matplotlib

        matplotlib.get_configdir()  # it remembers both answers
        matplotlib.get_cachedir()
    finally:
        del os.environ["MPLCONFIGDIR"]
