"""From a config to running ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.runtime.cluster import joined_ray, private_ray
from vla_rl.runtime.hardware import Hardware
from vla_rl.runtime.preflight import Purpose, find_warnings, plan_job
from vla_rl.suite import Suite, open_suite
from vla_rl.tracking import console
from vla_rl.tracking.loggers import Logger, open_loggers
from vla_rl.tracking.run_folder import RunFolder

if TYPE_CHECKING:
    from vla_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class Job:
    config: Config  # with every default filled in
    suite: Suite
    checkpoint: Checkpoint
    checkpoint_sha256: str
    folder: RunFolder
    ranks: Ranks
    log: Logger
    warnings: list[str]  # why a score may mislead


@contextlib.contextmanager
def start_job(config: Config, purpose: Purpose) -> Iterator[Job]:
    with contextlib.ExitStack() as stack:
        address = config.ray.address
        hardware = stack.enter_context(joined_ray(address)) if address else Hardware.of_this_machine()
        plan = plan_job(config, purpose, hardware)
        checkpoint, folder = plan.checkpoint, RunFolder.choose(config)
        config = plan.config.model_copy(update={"output_dir": folder.path})
        assert checkpoint and config.ranks
        suite = open_suite(config.env)
        console.say(checkpoint.describe())
        checkpoint.fetch_weights()

        stack.enter_context(folder.claim(config))
        console.say(_describe(config))
        warnings = find_warnings(config, suite, checkpoint)
        for warning in warnings:
            console.warn(warning)
        log = stack.enter_context(open_loggers(config, folder))
        gpus = config.ranks if config.device == "cuda" else 0
        scratch = None if address else stack.enter_context(private_ray(config.ranks, gpus))
        from vla_rl.runtime.ranks import Ranks  # imports Ray, which has to be set up first

        ranks = Ranks(config, purpose, checkpoint, hardware.cores_per_rank(config.ranks), scratch)
        yield Job(config, suite, checkpoint, checkpoint.sha256(), folder, ranks, log, warnings)


def _describe(config: Config) -> str:
    return (
        f"Suite: {config.env.suite}, at most {config.env.max_steps} actions an episode\n"
        f"Workers: ranks={config.ranks} device={config.device} precision={config.precision} "
        f"envs_per_rank={config.rollout.envs_per_rank}\n"
        f"Output: {config.output_dir}"
    )
