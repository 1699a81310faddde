"""Try a suite against the contract, and say what is wrong. It checks eval.tasks, or else the first three tasks."""

import multiprocessing
import os
import textwrap
from argparse import Namespace
from typing import Any
from unittest import mock

from vla_rl.cli.common import read_config
from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config
from vla_rl.doctor.recipe import check_demonstrations
from vla_rl.doctor.suite_contract import TaskCheck
from vla_rl.errors import InputError, MachineError, RunError
from vla_rl.preflight.checks import check_graphics
from vla_rl.preflight.choosing import choose_platform, config_for_sft, open_policy_before_sft
from vla_rl.real_robot import RealRobot
from vla_rl.suite import GPU_UUID_VARIABLE, Suite, open_suite
from vla_rl.utils.lifetime import die_with_parent

_TASKS_BY_DEFAULT = 3


def run(arguments: Namespace) -> None:
    config = config_for_sft(read_config(arguments))
    suite = open_suite(config.env)
    if isinstance(suite, RealRobot) and config.demos.path:
        if not _check_files(config, suite):
            raise RunError("The checks marked FAILED did not pass. docs/sft.md has what fine-tuning needs.")
        return print("All checks passed. This robot has no simulator to check.")
    choose_platform(config, suite)
    tasks = suite.select_tasks(config.eval.tasks)[: None if config.eval.tasks else _TASKS_BY_DEFAULT]
    settings = dotted(config) | {f"env.{key}": value for key, value in suite.prepare(config, download=True).items()}
    check_graphics(suite, "cpu")

    fits = _check_files(config, suite)
    # In a process like an env actor, which a simulator can crash without taking the report along.
    child = multiprocessing.get_context("spawn").Process(target=_check_tasks, args=(settings, tasks))
    with mock.patch.dict(os.environ, suite.actor_environment() | {GPU_UUID_VARIABLE: "", "PYTHONFAULTHANDLER": "1"}):
        child.start()
    child.join()
    if child.exitcode and child.exitcode < 0:
        raise RunError(f"The simulator died of signal {-child.exitcode}, in the check after the last one above.")
    if child.exitcode or not fits:
        raise RunError(f"{config.env.suite} failed the checks marked FAILED. docs/new-robot.md has the contract.")
    print(f"All checks passed, on {len(tasks)} of {len(suite.tasks)} tasks.")


def _check_files(config: Config, suite: Suite) -> bool:
    """The checkpoint and the demonstrations, if they are named."""
    fits = True
    if config.model.path:
        try:
            _report("checkpoint", f"{open_policy_before_sft(config, suite, download=False).settings.path} fits", None)
        except MachineError:
            print(f"{'--':<7}checkpoint: {config.model.path} is not on this machine, and was not checked", flush=True)
        except InputError as error:
            fits = _report("checkpoint", "fits the platform", str(error))
    if config.demos.path:
        try:
            _report("demonstrations", check_demonstrations(dotted(config)).detail.partition("\n")[0], None)
        except InputError as error:
            fits = _report("demonstrations", "can be learnt from", str(error))
    return fits


def _check_tasks(settings: dict[str, Any], tasks: list[int]) -> None:
    die_with_parent()
    config = config_from(settings)
    suite = open_suite(config.env)
    platform = choose_platform(config, suite)
    checks = (
        (suite.tasks[task], name, problem) for task in tasks for name, problem in TaskCheck(suite, platform, task).run()
    )
    raise SystemExit(not all([_report(*check) for check in checks]))  # noqa: C419  (every check is reported)


def _report(subject: str, name: str, problem: str | None) -> bool:
    print(f"{'FAILED' if problem else 'ok':<7}{subject}: {name}", flush=True)
    if problem:
        print(textwrap.indent(problem.rstrip(), " " * 7), flush=True)
    return problem is None
