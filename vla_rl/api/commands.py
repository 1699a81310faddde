"""Checks or runs a job in this process, by the name of its command."""

from pathlib import Path

from vla_rl.config.schema import Config
from vla_rl.driver.evaluate import EvalJob, ValOnlyJob
from vla_rl.driver.job import Job
from vla_rl.driver.recording import CollectJob
from vla_rl.driver.sft import SftJob
from vla_rl.driver.supervisor import run_job
from vla_rl.driver.train import TrainJob
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.choosing import config_for_sft
from vla_rl.preflight.continuing import as_continued
from vla_rl.preflight.plan import dry_run
from vla_rl.utils import console

_JOBS: dict[str, type[Job]] = {job.command(): job for job in (CollectJob, SftJob, TrainJob, EvalJob, ValOnlyJob)}
_WHEN_DONE = {
    "collect": "To learn from these episodes, give `vla-rl sft` demos.path={}",
    "train": "The checkpoints, results.json and report.html are in {}",
    "eval": "results.json and report.html are in {}",
}


def check(command: str, config: Config) -> tuple[Config, list[str]]:
    """A dry run. Returns the config with its defaults filled in, and warnings about what this machine lacks."""
    kind, address = _JOBS[command].kind, config.ray.address
    warnings = [f"The cluster at ray.address={address} was not asked; this machine stands in for it."] * bool(address)
    continued = as_continued(_for(command, config), kind)
    return dry_run(continued, kind, Hardware.of_this_machine(), warnings.append), warnings


def run(command: str, config: Config) -> Path:
    """Takes over this process's signals and environment. Returns the run's folder."""
    folder = run_job(_for(command, config), _JOBS[command])
    if message := _WHEN_DONE.get(_JOBS[command].kind.name):
        console.say(message.format(folder.path))
    return folder.path


def _for(command: str, config: Config) -> Config:
    return config_for_sft(config) if command == "sft" else config
