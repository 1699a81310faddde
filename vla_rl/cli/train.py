"""Improve a policy with GRPO."""

from argparse import Namespace

from vla_rl.cli import evaluate
from vla_rl.cli.common import add_dry_run, dry_run, read_config
from vla_rl.driver.supervisor import run_job
from vla_rl.driver.train import TrainJob
from vla_rl.utils import console

add_options = add_dry_run


def run(arguments: Namespace) -> None:
    config = read_config(arguments)
    if arguments.command == "eval":
        return evaluate.score(config, arguments)
    if arguments.dry_run:
        return dry_run(config, TrainJob.kind)
    folder = run_job(config, TrainJob)
    console.say(f"The checkpoints, results.json and report.html are in {folder.path}")
