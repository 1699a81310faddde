"""Imports hf-libero without its question on stdin, its files in the home folder or robosuite's log in /tmp."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from vla_rl.utils.disk import cache_home
from vla_rl.utils.importing import import_matplotlib

from .angles import read_angle


def import_environment() -> dict[str, str]:
    """In a process that starts with these variables, `import_libero` adds none.

    Ray's threads read the environment, and adding a variable meanwhile can cause a segmentation fault.
    """
    return {
        "LIBERO_CONFIG_PATH": str(Path(__file__).parent),
        "MPLCONFIGDIR": os.environ.get("MPLCONFIGDIR") or str(cache_home() / "matplotlib"),
        # OpenCV sets these as it is imported. Replacing a value does not move the table that the threads read.
        **{n: os.environ.get(n, "") for n in ("LD_LIBRARY_PATH", "QT_QPA_FONTDIR", "QT_QPA_PLATFORM_PLUGIN_PATH")},
    }


def import_libero(assets: Path) -> Any:
    """Returns `libero.libero.envs.env_wrapper`, set to read these assets."""
    if "libero.libero.envs.env_wrapper" not in sys.modules:
        import_matplotlib()
        with _own_config(), _own_macros():
            importlib.import_module("libero.libero.envs.env_wrapper")
    # hf-libero ignores the `assets` of its config, and offers no other way to name a folder.
    sys.modules["libero.libero"]._assets_path_cache = str(assets)  # type: ignore[attr-defined]
    return sys.modules["libero.libero.envs.env_wrapper"]


def without_eval(file: str) -> contextlib.AbstractContextManager[Any]:
    """Shadows `eval` in LIBERO's parser, so that safety does not depend on our tokenising a file exactly as it does."""
    parser = sys.modules["libero.libero.envs.bddl_utils"]
    return mock.patch.object(parser, "eval", lambda text: read_angle(text, file), create=True)


def compiling_with(compile_xml: Callable[[str], Any]) -> contextlib.AbstractContextManager[Any]:
    """robosuite gets its MuJoCo model from this function."""
    sim = sys.modules["robosuite.utils.binding_utils"].MjSim
    return mock.patch.object(sim, "from_xml_string", lambda xml: sim(compile_xml(xml)))


@contextlib.contextmanager
def _own_config() -> Iterator[None]:
    """A config that the user already has stays in force."""
    named = os.environ.get("LIBERO_CONFIG_PATH")
    if (Path(named or Path.home() / ".libero") / "config.yaml").exists():
        yield
        return
    os.environ["LIBERO_CONFIG_PATH"] = str(Path(__file__).parent)
    try:
        yield
    finally:
        if named is None:
            del os.environ["LIBERO_CONFIG_PATH"]
        else:
            os.environ["LIBERO_CONFIG_PATH"] = named


class _PrivateMacros(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Replaces `robosuite.macros_private`, the one hook that runs before robosuite opens its log."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "robosuite.macros_private" else None

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("robosuite.macros").FILE_LOGGING_LEVEL = None  # type: ignore[attr-defined]


@contextlib.contextmanager
def _own_macros() -> Iterator[None]:
    finder = _PrivateMacros()
    sys.meta_path.append(finder)  # last, so that a user's own file wins
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
