"""Earlier releases did not record a result's protocol or leaks. This infers them from the result and its run."""

import contextlib
from typing import Any

from vla_rl.config.recipe import config_from
from vla_rl.protocols.naming import CUSTOM, Protocol, nearest_protocol
from vla_rl.reports.results import Results, Training
from vla_rl.reports.roles import installed, schema_of
from vla_rl.suite import open_suite
from vla_rl.utils.text import spell_briefly

UNRECORDED = "unrecorded"
# How those releases ran LIBERO. They recorded some keys under other names, and only if they were not the default.
_LIBERO_MUJOCO, _LIBERO_SETTLE_STEPS = "3.3.2", 10
_KEYS = {"fidelity": "env.eval_fidelity", "frame_size": "env.fast_frame_size"}


def complete_protocol(results: Results, run_settings: dict[str, Any]) -> None:
    """Adds `name`, `departures` and `settings`. `run_settings` is empty for a results file without its folder."""
    protocol = results.protocol
    if isinstance(protocol.get("settings"), dict) and isinstance(protocol.get("departures"), list):
        return
    results.is_earlier = True
    if "hf-libero" in results.versions:
        protocol.setdefault("settle_steps", _LIBERO_SETTLE_STEPS)
    schema = schema_of(protocol.get("suite"))
    in_results = {_KEYS.get(key, f"env.{key}"): value for key, value in protocol.items()}
    known = run_settings | {key: value for key, value in in_results.items() if key in schema.roles}
    suite = installed("suite", protocol.get("suite"))
    # A built-in suite recorded all that was not its default.
    if is_known := bool(run_settings or (suite and suite.__module__.startswith("vla_rl."))):
        known = schema.unless_recorded | known
    protocol["settings"] = {
        key: value
        for key, value in known.items()
        if key.startswith("env.") and key != "env.suite" and schema.affects_score(key, known)
    }
    found = _name(results, is_known)
    protocol |= found._asdict()
    if found.name == CUSTOM:
        results.warnings.append(found.warning)


def had_benchmark_starts(training: Training) -> bool:
    return training.settings.get("env.train_starts") == "benchmark" and not _read_a_data_set(training)


def trained_on_scored_scenes(training: Training | None, results: Results) -> bool:
    """Those releases left only settings, and warnings in these words."""
    settings = training.settings if training else {}
    if results.trained_from and not settings:
        settings = {"env.train_starts": results.protocol.get("train_starts")}
    elif training and _read_a_data_set(training):
        return False
    warnings = "\n".join(results.warnings)
    if "trained with env.train_starts=benchmark" in warnings or settings.get("env.train_starts") == "benchmark":
        return results.protocol["settings"].get("env.eval_starts") != "fresh" and "bddl_sha256" not in results.protocol
    return bool(results.trained_from) and "validation seeds are training seeds too" in warnings


def _read_a_data_set(training: Training) -> bool:
    return training.command == "sft" and bool(training.settings.get("demos.path"))


def _name(results: Results, is_known: bool) -> Protocol:
    """Only a suite that is installed can say what its protocols are."""
    protocol, departures = results.protocol, _other_departures(results)
    tasks = protocol["tasks"] if isinstance(protocol.get("tasks"), list) else list(results.task_names)
    if installed("suite", protocol.get("suite")):
        with contextlib.suppress(Exception):  # its simulator is absent here, or it no longer takes these settings
            config = config_from(
                protocol["settings"]
                | {
                    "env.suite": protocol["suite"],
                    "eval.tasks": None if "bddl_sha256" in protocol else list(map(str, tasks)),
                    "eval.trials": protocol.get("trials"),
                    "eval.temperature": protocol.get("temperature"),
                    "device": protocol.get("device"),
                }
            )
            found = nearest_protocol(config, open_suite(config.env), departures)
            if is_known or found.departures:
                return found
    if tasks != list(range(len(tasks))):
        departures.append(f"eval.tasks={spell_briefly(tasks)}")
    horizon = f"env.max_steps={spell_briefly(protocol.get('max_steps'))}"
    return Protocol(CUSTOM, departures) if departures else Protocol(UNRECORDED, [horizon])


def _other_departures(results: Results) -> list[str]:
    protocol, found = results.protocol, []
    if isinstance(own := protocol.get("bddl_sha256"), dict):
        found.append(f"env.bddl={spell_briefly(list(own))}")
    if "hf-libero" in results.versions and (mujoco := results.versions.get("mujoco")) not in (None, _LIBERO_MUJOCO):
        found.append(f"MuJoCo {mujoco}")
    if protocol.get("gl") == "osmesa":
        found.append("MUJOCO_GL=osmesa")
    if isinstance(screening := protocol.get("seed_screening"), dict) and screening.get("validation") != "expert":
        found.append("seeds that RoboTwin's expert has not screened")
    return found
