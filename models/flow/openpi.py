"""The layout of openpi's PyTorch models, which RLinf uses too: weights and norm_stats.json. It imports no torch."""

import json
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_json
from vla_rl.platforms import RobotPlatform

CONFIG, NORM_STATS = "config.json", "norm_stats.json"
EXTRA_DIVISOR = 1e-6  # openpi adds it wherever it normalises
_PARTS = {"action": "actions", "proprio": "state"}  # by our name
_STATISTICS = ("mean", "std", "q01", "q99")


def statistics_files(folder: Path) -> dict[str, Path]:
    """By asset id, such as physical-intelligence/libero."""
    files = (file for depth in range(4) for file in sorted(folder.glob("*/" * depth + NORM_STATS)))
    return {_asset_id(file.relative_to(folder)): file for file in files}


def read_files(folder: Path) -> dict[str, Any]:
    files = [*folder.glob(CONFIG), *statistics_files(folder).values()]
    return {str(file.relative_to(folder)): read_json(file) for file in files}


def settings(files: dict[str, Any]) -> dict[str, Any]:
    """The model.* keys that these files record."""
    horizon = files.get(CONFIG, {}).get("action_horizon")
    return {"predicted_actions": horizon} if horizon else {}


def bounds(family: str) -> str:
    """openpi chooses by the model, and stores both kinds of statistics."""
    return "quantiles" if family == "pi05" else "mean_std"


def statistics(files: dict[str, Any], platform: RobotPlatform) -> dict[str, Any]:
    """By asset id, in the layout of our own statistics."""
    sizes = {"action": platform.action_size, "proprio": platform.proprio_size}
    return {
        _asset_id(Path(name)): {
            part: _unpadded(content["norm_stats"][theirs], sizes[part])
            for part, theirs in _PARTS.items()
            if theirs in content["norm_stats"]
        }
        for name, content in files.items()
        if name != CONFIG
    }


def export(files: dict[str, Any], key: str, statistics: dict[str, Any], predicted_actions: int) -> dict[str, bytes]:
    """The files, by name, with the statistics in use. They go where the original's were, since a config names that."""
    paths = {_asset_id(Path(name)): name for name in files if name != CONFIG}
    path = paths.get(key) or (next(iter(paths.values())) if len(paths) == 1 else f"assets/{key}/{NORM_STATS}")
    stored = files.get(path, {}).get("norm_stats", {})
    parts = {}
    for part, theirs in _PARTS.items():
        if part in statistics:
            width = len(stored.get(theirs, {}).get("mean", ()))  # older openpi needs its padding back
            columns = {name: statistics[part][name] for name in _STATISTICS if name in statistics[part]}
            parts[theirs] = {name: [*values, *[0.0] * (width - len(values))] for name, values in columns.items()}
    written: dict[str, Any] = {path: {"norm_stats": parts}}
    if CONFIG in files:
        written[CONFIG] = files[CONFIG] | {"action_horizon": predicted_actions}
    return {name: json.dumps(content, indent=2).encode() for name, content in written.items()}


def _asset_id(file: Path) -> str:
    return str(file.parent).removeprefix("assets/")


def _unpadded(columns: dict[str, Any], size: int) -> dict[str, Any]:
    """Only zeros are dropped, so the statistics of a robot with more dimensions are still refused."""
    known = {name: columns[name] for name in _STATISTICS if columns.get(name) is not None}
    is_padded = not any(any(values[size:]) for values in known.values())
    return {name: values[:size] if is_padded else values for name, values in known.items()}
