"""Detects the format of demonstrations, and opens them. A format's libraries are imported only when it is opened."""

import os
from pathlib import Path
from typing import Literal

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations.conventions import Converted
from vla_rl.demonstrations.source import Source, in_natural_order, reading
from vla_rl.errors import InputError, require_extra
from vla_rl.platforms import RobotPlatform

Format = Literal["lerobot", "rlds", "hdf5"]
_MARKS: dict[Format, str] = {"lerobot": "meta/info.json", "rlds": "dataset_info.json"}
_MODULES = {"lerobot": ("pyarrow", "av"), "rlds": ("tensorflow",), "hdf5": ("h5py",)}
_HDF5 = (".hdf5", ".h5")
_DEPTH = 5  # folder levels to search: RoboTwin's checkout has data/<config>/<task>/<robot>/data


def open_demonstrations(settings: DemoSettings, platform: RobotPlatform | None) -> Converted:
    """The episodes at `settings.path`, converted for the platform. Refuses data with an unknown convention."""
    demonstrations = Converted(open_source(settings), settings, platform)
    if demonstrations.questions:
        questions = "".join(f"\n- {question}" for question in demonstrations.questions)
        raise InputError(
            f"{settings.path} has conventions that cannot be detected. Inspect it with `vla-rl data`.{questions}"
        )
    return demonstrations


def open_source(settings: DemoSettings) -> Source:
    kind, path, files = check(settings)
    source: Source
    with reading(path):
        if kind == "lerobot":
            from vla_rl.demonstrations.lerobot import LeRobot

            source = LeRobot(files[0], settings.state, settings.keep_failed)
        elif kind == "rlds":
            from vla_rl.demonstrations.rlds import RLDS

            source = RLDS(files[0], settings.split, settings.state, settings.keep_failed)
        else:
            from vla_rl.demonstrations.hdf5 import open_hdf5

            source = open_hdf5(path, files, settings)
    if not len(source):
        fix = "All are marked as failed: demos.keep_failed=true reads them." if source.failed else "Is it complete?"
        raise InputError(f"{path} has no episode to learn from. {fix}")
    return source


def check(settings: DemoSettings) -> tuple[Format, Path, list[Path]]:
    """The format, `demos.path`, and what `_detect` found. Refuses a missing extra, and imports nothing heavy."""
    if settings.path is None:
        raise InputError("Set demos.path to a file or a folder of demonstrations.")
    with reading(settings.path):
        kind, files = _detect(settings.path)
    for module in _MODULES[kind]:
        require_extra(module, "tensorflow" if kind == "rlds" else "data")
    if kind != "rlds" and settings.split != "train":
        raise InputError(f"demos.split is for RLDS, and {settings.path} is not RLDS. Remove the key.")
    return kind, settings.path, files


def _detect(path: Path) -> tuple[Format, list[Path]]:
    """The data set's folder, or its HDF5 files."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a file or a folder of demonstrations on this machine.")
    if path.suffix in _HDF5 and not path.is_dir():
        return "hdf5", [path]
    level = [path] if path.is_dir() else []
    files: list[Path] = []
    for _ in range(_DEPTH + 1):
        sets = [(kind, folder) for folder in level for kind, mark in _MARKS.items() if os.path.exists(folder / mark)]  # noqa: PTH110
        if len(sets) > 1 or (sets and files):
            names = sorted(str(folder) for _, folder in sets)[:8] + [str(file) for file in files[:1]]
            raise InputError(f"{path} holds several data sets. Name one of them: {', '.join(names)}.")
        if sets:
            return sets[0][0], [sets[0][1]]
        readable = (folder for folder in level if folder == path or os.access(folder, os.R_OK | os.X_OK))
        entries = [entry for folder in readable for entry in folder.iterdir() if not entry.name.startswith(".")]
        files += [entry for entry in entries if entry.suffix in _HDF5]
        level = [entry for entry in entries if entry.is_dir()]
    if files:
        return "hdf5", sorted(files, key=in_natural_order)
    if (path / "meta_data/info.json").exists():
        raise InputError(
            f"{path} is LeRobot v1, and only v2.0 to v3.0 are supported. Convert it with lerobot's scripts."
        )
    for folder in list(path.parents)[:_DEPTH]:
        if any((folder / mark).exists() for mark in _MARKS.values()):
            raise InputError(f"{path} is only a part of a data set. Name its folder, {folder}.")
    raise InputError(
        f"{path} holds no demonstrations in a known format: LeRobot (meta/info.json), RLDS (dataset_info.json), or "
        "the .hdf5 files of LIBERO, RoboTwin or ALOHA. If it is still being written or unpacked, let that finish."
    )
