"""Which runs are seeds of one method, and what to call it."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vla_rl.config.schema import Config
from vla_rl.config.validation import defaults
from vla_rl.reading.runs import Run
from vla_rl.reading.text import spell

_WEIGHTS, _DEMOS = "model.path", "demos.path"
_ALWAYS = ("model.", "precision", "eval.temperature", "checkpoint.step")
_TRAINING_SCENES = ("env.train_", "env.fidelity", "env.fast_frame_size")
_OF_A_METHOD = {
    "eval": _ALWAYS,
    "train": (*_ALWAYS, "algorithm.", "train.", "rollout.temperature", "memory.freeze_vision", *_TRAINING_SCENES),
    "sft": (*_ALWAYS, "sft.", "demos.", "train.tasks", "train.weight_decay", "train.max_grad", "memory.freeze_vision"),
}
_WITHOUT_EFFECT = (
    *("model.fallback_path", "model.base_path", "model.small_files"),
    *("train.save_", "train.keep_", "train.micro_batch_chunks"),
    *("sft.save_", "sft.eval", "sft.loaders", "demos.content"),
)
# How a release behaved that lacked a key, where that is not the key's default.
_FORMERLY = {"model.head": "tokens", "model.stop_token": True, "env.fidelity": "exact", "sft.held_out": 0.0}


def name_methods(runs: Sequence[Run]) -> dict[Run, str]:
    """The command, and the settings in which runs of that command on one suite differ.

    What differs only from suite to suite, as the checkpoint and often the recipe do, does not split a method.
    """
    settings = method_settings(runs)
    telling: dict[str, dict[str, None]] = defaultdict(dict)
    for (command, _), peers in _grouped(runs).items():
        telling[command] |= dict.fromkeys(_telling_keys([settings[run] for run in peers]))
    return {
        run: " ".join([run.command, *(f"{key}={spell(settings[run].get(key))}" for key in telling[run.command])])
        for run in runs
    }


def method_settings(runs: Sequence[Run]) -> dict[Run, dict[str, Any]]:
    """Those that bear on what each run learnt and how it acts. `{}` stands for the suite's name in them."""
    unless_set = defaults(Config) | _FORMERLY
    weights = _name_by_hash(runs, _WEIGHTS, lambda run: run.start_sha256)
    demos = _name_by_hash(runs, _DEMOS, lambda run: run.settings.get("demos.content"))
    settings = {
        run: {
            key: _without_suite(value, run)
            for key, value in (unless_set | run.settings | {_WEIGHTS: weights[run], _DEMOS: demos[run]}).items()
            if key.startswith(_OF_A_METHOD.get(run.command, _ALWAYS)) and not key.startswith(_WITHOUT_EFFECT)
        }
        for run in runs
    }
    for values in settings.values():
        if values.get("env.fidelity") == "exact":
            values.pop("env.fast_frame_size", None)  # it is not read then, and earlier releases lack it
    return settings


def differing(settings: Iterable[dict[str, Any]]) -> list[str]:
    first, *others = settings
    every_key = dict.fromkeys(itertools.chain(first, *others))
    return [key for key in every_key if any(other.get(key) != first.get(key) for other in others)]


def _telling_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Other weights bring their own `model.*` keys, which would only lengthen the name."""
    by_weights = defaultdict(list)
    for values in settings:
        by_weights[values[_WEIGHTS]].append(values)
    chosen = {_WEIGHTS, *(key for same in by_weights.values() for key in differing(same))}
    return [key for key in differing(settings) if key in chosen or not key.startswith("model.")]


def _grouped(runs: Sequence[Run]) -> dict[tuple[str, str], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.command, run.suite].append(run)
    return groups


def _name_by_hash(runs: Sequence[Run], key: str, digest: Callable[[Run], str | None]) -> dict[Run, str]:
    """Weights and data are told apart by their hash, and called by the first path at which they were met."""
    names = {}
    for peers in _grouped(runs).values():
        paths: dict[str, str] = {}
        for run in peers:
            path = spell(run.settings.get(key))
            identity = str(digest(run) or path)
            if identity not in paths:
                paths[identity] = f"{path}@{identity[:8]}" if path in paths.values() else path
            names[run] = paths[identity]
    return names


def _without_suite(value: Any, run: Run) -> Any:
    if not isinstance(value, str):
        return value
    words = run.suite.removeprefix("robotwin2_").split("_")
    return re.sub(rf"(?<![a-z0-9]){'[-_]?'.join(map(re.escape, words))}(?![a-z0-9])", "{}", value, flags=re.IGNORECASE)
