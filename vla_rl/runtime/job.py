"""From a config to running ranks. Everything that can be checked is checked before the first worker starts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vla_rl import plugins
from vla_rl.checkpoint import Checkpoint, open_checkpoint
from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config, ModelSettings
from vla_rl.errors import InputError
from vla_rl.runtime.cluster import joined_ray, private_ray
from vla_rl.runtime.hardware import Hardware
from vla_rl.suite import Suite, open_suite
from vla_rl.tracking import console
from vla_rl.tracking.loggers import Logger, check_backends, open_loggers
from vla_rl.tracking.run_folder import RunFolder

if TYPE_CHECKING:
    from vla_rl.runtime.ranks import Purpose, Ranks


@dataclass(frozen=True)
class Job:
    config: Config  # with every default filled in
    suite: Suite
    checkpoint: Checkpoint
    checkpoint_sha256: str
    folder: RunFolder
    ranks: Ranks
    log: Logger


@contextlib.contextmanager
def start_job(config: Config, purpose: Purpose) -> Iterator[Job]:
    suite = open_suite(config.env)
    _check_against_suite(config, suite, purpose)
    check_backends(config.log)
    folder = RunFolder.choose(config)
    with contextlib.ExitStack() as stack:
        address = config.ray.address
        hardware = stack.enter_context(joined_ray(address)) if address else Hardware.of_this_machine()
        filled: dict[str, Any] = hardware.plan(config, suite)
        checkpoint = open_checkpoint(_model_settings(config, suite))
        filled |= {f"env.{key}": value for key, value in suite.prepare().items()}
        filled |= {f"model.{key}": value for key, value in checkpoint.settings}
        config = config_from(dotted(config) | filled | {"output_dir": folder.path, "env.max_steps": suite.max_steps})
        assert config.ranks
        console.say(checkpoint.describe())
        checkpoint.fetch_weights()

        stack.enter_context(folder.claim(config))
        console.say(_describe(config))
        log = stack.enter_context(open_loggers(config, folder))
        gpus = config.ranks if config.device == "cuda" else 0
        scratch = None if address else stack.enter_context(private_ray(config.ranks, gpus))
        from vla_rl.runtime.ranks import Ranks  # imports Ray, which has to be set up first

        ranks = Ranks(config, purpose, checkpoint.folder, hardware.cores_per_rank(config.ranks), scratch)
        yield Job(config, open_suite(config.env), checkpoint, checkpoint.sha256(), folder, ranks, log)


def _check_against_suite(config: Config, suite: Suite, purpose: Purpose) -> None:
    for key, tasks in (("train.tasks", config.train.tasks), ("eval.tasks", config.eval.tasks)):
        try:
            suite.select_tasks(tasks)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    most = suite.scene_count("validation")
    if most is not None and config.eval.trials > most:
        raise InputError(
            f"eval.trials={config.eval.trials}, but a task has {most} validation scenes. Set at most {most}."
        )
    if purpose == "sft" and not suite.has_expert:
        raise InputError(f"`vla-rl sft` learns from a scripted expert, and {config.env.suite} has none. tabletop does.")


def _model_settings(config: Config, suite: Suite) -> ModelSettings:
    path = config.model.path or suite.default_checkpoint
    if path is None:
        raise InputError(f"{config.env.suite} has no default checkpoint. Set model.path to a folder or a Hub id.")
    platform = config.model.platform or suite.platform.name
    if plugins.load("platform", platform) != suite.platform:
        raise InputError(
            f"model.platform={platform} does not fit this robot: {config.env.suite} uses the "
            f"{suite.platform.name!r} platform. Leave model.platform out."
        )
    return config.model.model_copy(update={"path": str(path), "platform": platform})


def _describe(config: Config) -> str:
    return (
        f"Suite: {config.env.suite}, at most {config.env.max_steps} actions an episode\n"
        f"Workers: ranks={config.ranks} device={config.device} precision={config.precision} "
        f"envs_per_rank={config.rollout.envs_per_rank}\n"
        f"Output: {config.output_dir}"
    )
