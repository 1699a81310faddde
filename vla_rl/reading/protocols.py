"""Whether two scores come from the same test."""

from pathlib import PurePath
from typing import Any

from vla_rl.config.model import ModelSettings
from vla_rl.reading.results import PACKAGES, Results
from vla_rl.reading.text import spell_briefly

Differences = dict[str, tuple[Any, Any]]

# These describe who took the test. Any other key is part of the test, so a suite's new key is never overlooked.
_OF_THE_POLICY = {
    *ModelSettings.model_fields,
    *("chunk_length", "image_steps", "decoding", "temperature", "device", "precision", "deterministic"),
}
_NOT_SIMULATORS = {"python", *PACKAGES}
_LIBERO_SETTLE_STEPS = 10  # before it was a setting, and so recorded


def evaluation_protocol(results: Results) -> dict[str, Any]:
    """All that decides the validation episodes, besides the policy."""
    other = _OF_THE_POLICY | {"name", "departures", "settings"}
    found = {k: v for k, v in results.protocol.items() if k not in other and not k.startswith("train_")}
    # A suite in a user's file is the same in any folder, and a suite may have fewer scenes than eval.trials.
    found["suite"] = PurePath(str(found.get("suite"))).name
    found["tasks"] = sorted({task for task, _ in results.scenes})
    found["trials"] = max(trial for _, trial in results.scenes) + 1
    if isinstance(screening := found.get("seed_screening"), dict):
        found["seed_screening"] = screening.get("validation")
    if "hf-libero" in results.versions:
        found.setdefault("settle_steps", _LIBERO_SETTLE_STEPS)
    return found | {f"{name} version": v for name, v in results.versions.items() if name not in _NOT_SIMULATORS}


def protocol_differences(a: Results, b: Results) -> Differences:
    found = _differences(evaluation_protocol(a), evaluation_protocol(b))
    if "suite" in found:
        return {"suite": found["suite"]}  # the rest follows from it
    names = _differences(a.task_names, b.task_names)
    return found | {f"task {task}": pair for task, pair in names.items() if None not in pair}


def policy_differences(a: Results, b: Results) -> Differences:
    """Of what both have recorded."""
    found = _differences(a.protocol, b.protocol)
    shared = _OF_THE_POLICY & a.protocol.keys() & b.protocol.keys() | {"temperature"}
    differences = {key: pair for key, pair in found.items() if key in shared}
    if all(isinstance(platform, dict) for platform in differences.get("platform", [None])):
        differences |= {f"platform.{key}": pair for key, pair in _differences(*differences.pop("platform")).items()}
    return differences


def spell_difference(key: str, a: Any, b: Any) -> str:
    """Long lists and tables are shown where they part."""
    if isinstance(a, dict) and isinstance(b, dict):
        inner, pair = next(iter(_differences(a, b).items()), ("", (None, None)))
        return spell_difference(f"{key}.{inner}", *pair)
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b) > 10:
        index = next(i for i in range(len(a)) if a[i] != b[i])
        return spell_difference(f"{key}[{index}]", a[index], b[index])
    return f"{key}: {spell_briefly(a)} against {spell_briefly(b)}"


def _differences(a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, tuple[Any, Any]]:
    return {key: (a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key)}
