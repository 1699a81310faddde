"""For `replay`: the settings of a stored run, and the weights that each --checkpoint means."""

import os
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from vla_rl.checkpoints.locating import locate
from vla_rl.config import plugins
from vla_rl.config.recipe import checked_config, dotted
from vla_rl.config.roles import declared_roles
from vla_rl.config.schema import Config, EnvSettings
from vla_rl.config.validation import expand_home
from vla_rl.driver.results import read_start_results
from vla_rl.errors import InputError
from vla_rl.reports.results import Results
from vla_rl.reports.runs import LEARNING, Run, read_run
from vla_rl.runs.changes import CONFIG_FILES
from vla_rl.runs.earlier import FORMERLY, is_of_earlier_release
from vla_rl.runs.folder import RECORD, RunFolder
from vla_rl.storage.readers import is_in_a_run
from vla_rl.utils.text import spell

# The run's keys that an episode or its speed depends on. The others may name files and machines that are gone.
_KEPT = (
    *("env.", "eval.", "shifts.eval", "faults.", "train.tasks", "train.protocol", "rollout.envs_per_actor"),
    *("seed", "deterministic", "precision", "compile", "in_process"),
)
_PLUGINS = ("env.suite", "model.kind", "model.platform")


class Source(NamedTuple):
    """Some weights, and what is known of them."""

    label: str
    settings: dict[str, Any]  # its model.* keys
    results: Results | None = None  # their stored evaluation
    sha256: str | None = None  # that they must have
    is_foreign: bool = False  # they are another run's
    is_start: bool = False  # they are at the run's own model.path


def find_source(run: Run, name: str | int | os.PathLike[str]) -> Source:
    """`name` is start, best, last, a step of this run, or any other run or checkpoint."""
    assert run.folder
    if not isinstance(name, os.PathLike) and (name in ("start", "best", "last") or str(name).isdecimal()):
        return _of_run(run, _step_named(run, str(name)))
    path = expand_home(str(name))
    if (path / RECORD).is_file():
        other = read_run(path, path.resolve().name)
        source = _of_run(other, _step_named(other, "last"))
    elif is_in_a_run(folder := locate(str(name), download=True).folder) and (folder.parent.parent / RECORD).is_file():
        other = read_run(folder.parent.parent, folder.parent.parent.name)
        source = _of_run(other, int(folder.name.removeprefix("step_")))
    else:
        return Source(path.name or str(name), {"model.path": str(name)})
    is_own = other.folder and other.folder.samefile(run.folder)
    return source if is_own else source._replace(label=f"{other.name}, {source.label}", is_foreign=True, is_start=False)


def config_for(run: Run, source: Source, overrides: Mapping[str, Any]) -> Config:
    """An evaluation of `source` on the run's scenes, by one rank on this machine."""
    kept = {key: value for key, value in run.settings.items() if key.startswith(_KEPT) and not key.endswith(".sha256")}
    values = kept | {"device": "cpu" if run.settings.get("device") == "cpu" else "auto", "ranks": 1} | source.settings
    overrides = {key: value for key, value in overrides.items() if key != "model.path" or source.is_start}
    _refuse_code(values, overrides)
    if is_of_earlier_release(run.settings):
        known = dotted(checked_config(values | dict(overrides)))
        values = {k: v for k, v in FORMERLY.items() if k in known and k.startswith(("env.", "eval."))} | values
    return checked_config(values | dict(overrides))


def _refuse_code(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """A run's folder may have come from anyone, so only the user can name something to execute."""
    stored = {key: value for key, value in values.items() if value and key not in overrides}
    keys = {key for key in _PLUGINS if plugins.in_file(str(stored.get(key)))}
    suites = plugins.split_names(overrides.get("env.suite") or stored.get("env.suite", ""))
    # A suite's own keys are known only from its code.
    types = [] if "env.suite" in keys else [plugins.load_class("suite", name).settings_type for name in suites]
    for settings_type in (EnvSettings, *types):
        keys |= {key for key, role in declared_roles(settings_type, "env.").items() if role.runs_code and key in stored}
    if keys:
        words = shlex.join(f"{key}={spell(stored[key], 'null')}" for key in sorted(keys))
        raise InputError(f"The run asks for code outside the installed packages. If you trust it, add: {words}")


def _step_named(run: Run, name: str) -> int:
    assert run.folder
    steps = {"start": 0, "best": run.best_step, "last": max(RunFolder(run.folder).saved_steps(), default=0)}
    if (step := steps[name] if name in steps else int(name)) is None:
        raise InputError(f"{run.folder} has no best checkpoint. {_choices(run)}")
    return step


def _of_run(run: Run, step: int) -> Source:
    assert run.folder
    settings = {key: value for key, value in run.settings.items() if key.startswith("model.") and key != CONFIG_FILES}
    if is_of_earlier_release(run.settings):
        settings = {key: value for key, value in FORMERLY.items() if key.startswith("model.")} | settings
    evaluations = (run.incomplete, run.results, read_start_results(run.folder))
    results = next((found for found in evaluations if found and found.checkpoint.step == step), None)
    if step == 0:
        if run.command == "sft":
            raise InputError(
                f"`vla-rl sft` may change the model before its first step, so {run.folder} has no start to replay. "
                f"{_choices(run)}"
            )
        label = "start" if run.command in LEARNING else "evaluated weights"
        return Source(label, settings, results, run.start_sha256, is_start=True)
    if not (folder := RunFolder(run.folder).checkpoint(step)).is_dir():
        raise InputError(f"{run.folder} has kept no checkpoint of step {step}. {_choices(run)}")
    settings |= {"model.path": str(folder.resolve()), "model.adapt": False}
    settings |= {"model.platform": None, "model.fallback_path": None}  # it has its own copies
    settings |= {} if settings.get("model.lora_rank") else {"model.base_path": None}
    return Source(f"step {step}", settings, results, results.checkpoint.sha256 if results else None)


def _choices(run: Run) -> str:
    assert run.folder
    own = ["start"] * (run.command != "sft") + list(map(str, RunFolder(run.folder).saved_steps()))
    return f"Set --checkpoint to {', '.join(own)}{' or ' * bool(own)}the path of another checkpoint."
