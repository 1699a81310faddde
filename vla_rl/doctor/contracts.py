"""`vla-rl check`: runs the checks of a suite's contract or of a policy's, and prints each result."""

import multiprocessing
import os
import textwrap
from typing import Any
from unittest import mock

from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config
from vla_rl.doctor.recipe import check_demonstrations
from vla_rl.doctor.suite_contract import TaskCheck
from vla_rl.errors import InputError, MachineError, RunError
from vla_rl.preflight.checks import check_graphics
from vla_rl.preflight.choosing import choose_platform, open_policy_before_sft
from vla_rl.real_robot import RealRobot
from vla_rl.suite import GPU_UUID_VARIABLE, Suite, open_suite
from vla_rl.utils.lifetime import die_with_parent

_TASKS_BY_DEFAULT = 3


def check_suite(config: Config) -> None:
    suite = open_suite(config.env)
    if isinstance(suite, RealRobot) and config.demos.path:
        if not _check_files(config, suite):
            raise RunError("The checks marked FAILED did not pass. docs/sft.md has what fine-tuning needs.")
        return print("All checks passed. This robot has no simulator to check.")
    choose_platform(config, suite)
    tasks = suite.select_tasks(config.eval.tasks)
    if not config.eval.tasks:
        tasks = [task for task in tasks if suite.locate(task)[1] < _TASKS_BY_DEFAULT]
    settings = dotted(config) | {f"env.{key}": value for key, value in suite.prepare(config, download=True).items()}
    check_graphics(suite, "cpu")

    fits = _check_files(config, suite)
    # In a subprocess, as in an env actor, so that we can still report a crash of the simulator.
    child = multiprocessing.get_context("spawn").Process(target=_check_tasks, args=(settings, tasks))
    with mock.patch.dict(os.environ, suite.actor_environment() | {GPU_UUID_VARIABLE: "", "PYTHONFAULTHANDLER": "1"}):
        child.start()
    child.join()
    if child.exitcode and child.exitcode < 0:
        raise RunError(f"The simulator died of signal {-child.exitcode}, in the check after the last one above.")
    if child.exitcode or not fits:
        raise RunError(f"{config.env.suite} failed the checks marked FAILED. docs/new-robot.md has the contract.")
    print(f"All checks passed, on {len(tasks)} of {len(suite.tasks)} tasks.")


def check_policy(config: Config) -> None:
    checkpoint = open_policy_before_sft(config, open_suite(config.env))
    checkpoint.fetch_weights()
    print(checkpoint.describe(), flush=True)
    from vla_rl.doctor.policy_contract import PolicyCheck

    # An adapter adds only the core's own code to its base.
    if not all([_report("policy", *check) for check in PolicyCheck(checkpoint.base).run()]):  # noqa: C419
        raise RunError("The policy failed the checks marked FAILED. docs/new-policy.md has the contract.")
    print("All checks passed.")


def _check_files(config: Config, suite: Suite) -> bool:
    """The checkpoint and the demonstrations, if they are named."""
    fits = True
    if config.model.kind:
        print(f"{'--':<7}policy: add --policy to test the model itself", flush=True)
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
            fits = _report("demonstrations", "are usable for fine-tuning", str(error))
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
