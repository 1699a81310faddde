"""Finds out the format of demonstrations, and opens them. A format's libraries are imported only when it is opened."""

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
_HDF5 = (".hdf5", ".h5")
_DEPTH = 5  # of folders below the path: RoboTwin's checkout has data/<config>/<task>/<robot>/data


def check(settings: DemoSettings) -> None:
    """Refuses a path in no known format, or one whose extra is not installed. Imports nothing heavy."""
    _find(settings)


def open_demonstrations(settings: DemoSettings, platform: RobotPlatform | None) -> Converted:
    """The episodes at `settings.path`, in the platform's terms. Refuses data that leaves a convention open."""
    demonstrations = Converted(open_source(settings), settings, platform)
    if demonstrations.questions:
        questions = "".join(f"\n- {question}" for question in demonstrations.questions)
        raise InputError(f"{settings.path} does not say all that training needs. `vla-rl data` shows it.{questions}")
    return demonstrations


def open_source(settings: DemoSettings) -> Source:
    kind, paths = _find(settings)
    source: Source
    with reading(settings.path):
        if kind == "lerobot":
            from vla_rl.demonstrations.lerobot import LeRobot

            source = LeRobot(paths[0], settings)
        elif kind == "rlds":
            from vla_rl.demonstrations.rlds import RLDS

            source = RLDS(paths[0], settings)
        else:
            from vla_rl.demonstrations.hdf5 import open_hdf5

            source = open_hdf5(paths, settings)
    if not len(source):
        fix = "All are marked as failed: demos.keep_failed=true reads them." if source.failed else "Is it whole?"
        raise InputError(f"{settings.path} has no episode to learn from. {fix}")
    return source


def _find(settings: DemoSettings) -> tuple[Format, list[Path]]:
    if settings.path is None:
        raise InputError("Set demos.path to a file or a folder of demonstrations.")
    with reading(settings.path):
        kind, paths = _detect(settings.path)
    if kind == "rlds":
        require_extra("tensorflow", "tensorflow")
    else:
        for module in ("h5py",) if kind == "hdf5" else ("pyarrow", "av"):
            require_extra(module, "data")
    if kind != "rlds" and settings.split != "train":
        raise InputError(f"demos.split is for RLDS, and {settings.path} is not. Drop the key.")
    return kind, paths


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
        raise InputError(f"{path} is LeRobot v1, and v2.0 to v3.0 are read. Convert it with lerobot's scripts.")
    for folder in list(path.parents)[:_DEPTH]:
        if any((folder / mark).exists() for mark in _MARKS.values()):
            raise InputError(f"{path} is only a part of a data set. Name its folder, {folder}.")
    raise InputError(
        f"{path} holds no demonstrations in a known format: LeRobot (meta/info.json), RLDS (dataset_info.json), or "
        "the .hdf5 files of LIBERO, RoboTwin or ALOHA. If it is still being written or unpacked, let that finish."
    )
