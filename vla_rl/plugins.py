"""Finds suites, policies and platforms. The built-in ones take the same route as anyone else's."""

import functools
import hashlib
import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, unknown
from vla_rl.limits import refuse_lfs_pointer

Kind = Literal["suite", "model kind", "platform"]
_GROUPS = {"suite": "vla_rl.suites", "model kind": "vla_rl.policies", "platform": "vla_rl.platforms"}


def names(kind: Kind) -> list[str]:
    return sorted(entry_points(group=_GROUPS[kind]).names)


def in_file(name: str) -> bool:
    return ".py:" in name


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def absolute(name: str) -> str:
    """A plugin's name as any process can use it, whatever its working folder."""
    if is_yaml(name):
        return str(expand_home(name).resolve())
    if not in_file(name):
        return name
    file, _, attribute = name.rpartition(":")
    return f"{expand_home(file).resolve()}:{attribute}"


PluginName = Annotated[str, AfterValidator(absolute)]


@functools.cache
def load(kind: Kind, name: str) -> Any:
    """The object behind an entry point's name, or behind `file.py:name`."""
    if in_file(name):
        return from_file(name)
    for entry in entry_points(group=_GROUPS[kind], name=name):
        return entry.load()
    raise unknown(kind, name, names(kind))


def from_file(name: str) -> Any:
    file, _, attribute = absolute(name).rpartition(":")
    module = _import_file(Path(file))
    if not hasattr(module, attribute):
        raise unknown(f"name in {file}:", attribute, (n for n in vars(module) if not n.startswith("_")))
    return getattr(module, attribute)


@functools.cache
def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise InputError(f"The plugin file {file} does not exist. Give it as path/to/file.py:name.")
    refuse_lfs_pointer(file)
    name = f"_vla_rl_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
