"""The commands that repeat a stored evaluation or training run, as they can be typed on another machine.

They state every setting that changes the result, so they do not depend on a later release's defaults.
"""

import re
import shlex
from pathlib import Path
from typing import Any

from vla_rl.config import plugins
from vla_rl.config.recipe import named_recipes
from vla_rl.publishing.redaction import FOLDER, redact
from vla_rl.reports.results import Results, Training
from vla_rl.reports.roles import installed, model_keys_of, schema_of
from vla_rl.runs.changes import CONFIG_FILES, PROTOCOL
from vla_rl.runs.earlier import FORMERLY
from vla_rl.storage.digests import PREFIX
from vla_rl.utils.text import one_line, spell

THIS_MODEL = f"{FOLDER}this-model"  # a push puts the Hub id in its place
_WIDTH = 100
_NOT_KEYS = (PROTOCOL, CONFIG_FILES, "demos.content")  # run.json lists them among its settings
_INSTALLED = ("env.python", "env.assets", "env.root")  # where the simulator is, which each machine finds for itself
_OWN_FUNCTION = re.compile(r"(\w+) in a file with sha256 (\w+)")  # as run.json describes it


def evaluation_command(results: Results, run_settings: dict[str, Any], model: dict[str, Any]) -> str:
    """`model` has the model.* keys that the export itself needs. The run's settings fill in what the results lack."""
    protocol = results.protocol
    of_run = _read_by("eval", run_settings)
    settings = {"model.path": THIS_MODEL} | model | model_keys_of(protocol) | {"env.suite": protocol["suite"]}
    settings |= {key: value for key, value in of_run.items() if key.startswith("env.") or key == "train.tasks"}
    for key, value in protocol["settings"].items():  # a file is recorded by its digest
        settings[key] = of_run.get(key, f"{FOLDER}file") if str(value).startswith(PREFIX) else value
    departures = dict(departure.partition("=")[::2] for departure in results.departures)
    settings |= {
        "eval.protocol": run_settings.get("eval.protocol"),
        "eval.tasks": protocol["tasks"] if "eval.tasks" in departures else None,
        "eval.sample": departures.get("eval.sample"),
        "eval.trials": protocol["trials"],
        "eval.temperature": protocol.get("temperature"),
        "shifts.eval": list(results.shifts) or None,
        **results.shift_settings,
        **{key: protocol.get(key) for key in ("device", "precision", "deterministic")},
    }
    return _command("eval --val-only", settings)


def training_command(training: Training) -> str:
    known = schema_of(training.settings.get("env.suite")).roles
    lacking = {key: value for key, value in FORMERLY.items() if key in known and key not in training.settings}
    settings = _read_by(training.command, training.settings | lacking)
    for key, value in settings.items():
        if key.startswith("algorithm.") and (function := _OWN_FUNCTION.fullmatch(str(value))):
            settings[key] = f"{FOLDER}{function[2]}.py:{function[1]}"
    if is_shipped(settings.get("model.path"), settings):
        settings["model.path"] = None
    return _command(training.command, settings)


def is_shipped(path: object, settings: dict[str, Any]) -> bool:
    """Whether that is the checkpoint which comes with the suite of these settings."""
    default = getattr(installed("suite", _first_suite(settings)), "default_checkpoint", None)
    return default is not None and str(Path(default).resolve()) == path


def _read_by(command: str, settings: dict[str, Any]) -> dict[str, Any]:
    schema = schema_of(settings.get("env.suite"))

    def matters(key: str) -> bool:
        if key in (*_NOT_KEYS, *_INSTALLED) or key.startswith(f"{PROTOCOL}.") or key.endswith(".sha256"):
            return False
        if key.startswith("demos."):  # a curriculum reads them too
            return bool(settings.get("demos.path"))
        role = schema.role(key)
        # These only choose or permit the values of other keys, which may be refused without them.
        is_rule = key.startswith("env.") or key in ("train.protocol", "eval.protocol")
        return role.is_read(command, settings) and (is_rule or role.effect not in ("machine", "operation"))

    return {key: value for key, value in settings.items() if matters(key)}


def _first_suite(settings: dict[str, Any]) -> str:
    return plugins.split_names(str(settings.get("env.suite")))[0]


def _recipe(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of a recipe to override, and what it sets."""
    suite = _first_suite(settings)
    recipes = named_recipes(suite) if installed("suite", suite) else {}
    for name, values in recipes.items():
        if name == suite or values.get("env.task") == settings.get("env.task"):
            return name, values
    return next(iter(recipes.items()), (suite, {"env.suite": suite}))


def _command(job: str, settings: dict[str, Any]) -> str:
    name, recipe = _recipe(settings)
    settings = settings | {key: None for key in recipe if key.startswith("model.") and key not in settings}
    if settings.get("env.suite") == recipe["env.suite"]:
        del settings["env.suite"]
    words = [f"{key}={spell(redact(v, key), 'null')}" for key, v in settings.items() if v is not None or key in recipe]
    lines = [f"vla-rl {job}"]
    for word in (shlex.quote(one_line(word)) for word in (redact(name), *words)):
        if len(lines[-1]) + len(word) > _WIDTH:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)
