"""Questions for the simulator's own Python interpreter, which env.python may set apart from the driver's."""

import functools
import json
import os
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any, NamedTuple

from pydantic_core import to_json

from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config
from vla_rl.errors import InputError, MachineError
from vla_rl.protocols.suite_code import simulator_packages
from vla_rl.suite import Suite, open_suite
from vla_rl.utils.checks import Check, Finding

_FIX = "Make an environment with the simulator in it, and the same Python, Ray and vla-rl as this one. See docs/gpu.md."


def prepare(config: Config, download: bool) -> dict[str, Any]:
    return _ask(config, "prepare", download)


class Simulator(NamedTuple):
    versions: dict[str, str]
    warnings: list[str]


def describe(config: Config) -> Simulator:
    return Simulator(*_ask(config, "describe", False)[:2])


def departures(config: Config, suite: Suite) -> list[str]:
    """How the installation and the suite's files depart from every published protocol."""
    return _ask(config, "describe", False)[2] if config.env.python else suite.departures()


def _ask(config: Config, question: str, download: bool) -> Any:
    if config.env.python is None:
        return _answer(config, question, download)
    return _ask_elsewhere(config.env.python, json.dumps(dotted(config)), question, download)


def _answer(config: Config, question: str, download: bool) -> Any:
    suite = open_suite(config.env)
    if question == "prepare":
        return suite.prepare(config, download)
    versions = {name: found for member in suite.members for name, found in _versions(member).items()}
    return versions, suite.warnings(config.eval.trials), suite.departures()


def _versions(suite: Suite) -> dict[str, str]:
    try:
        return {name: version(name) for name in vars(suite).get("packages") or simulator_packages(type(suite))}
    except PackageNotFoundError as error:
        raise MachineError(
            f"The suite {suite.settings.suite} lists {error.name!r} in its `packages`, which is not installed. "
            "Install it, or list the name that pip shows."
        ) from None


@functools.cache
def _ask_elsewhere(python: str, settings: str, question: str, download: bool) -> Any:
    if not (os.path.isfile(python) and os.access(python, os.X_OK)):  # noqa: PTH113
        raise MachineError(f"env.python={python} is not a program. Name an interpreter, such as VENV/bin/python.")
    arguments = (settings, question, download, _shared_versions())
    deadline = 3600 if download else 120
    check = Check("env.python", f"{__name__}:answer_in_child", _FIX, arguments, deadline=deadline, python=python)
    if (finding := check.run()).status != "ok":
        raise MachineError(f"In env.python={python}: {finding}")
    return json.loads(finding.detail)


def answer_in_child(settings: str, question: str, download: bool, wanted: dict[str, str]) -> Finding:
    """Ray passes pickled objects and code between the two, so these have to agree."""
    for name, found in _shared_versions().items():
        if found != wanted[name]:
            raise InputError(f"{name} is {found} there, and {wanted[name]} here.")
    return Finding("ok", to_json(_answer(config_from(json.loads(settings)), question, download)).decode())


def _shared_versions() -> dict[str, str]:
    return {"Python": python_version(), **{name: version(name) for name in ("ray", "vla-rl")}}
