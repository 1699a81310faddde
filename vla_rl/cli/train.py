"""Improve a policy with GRPO."""

from argparse import Namespace

from vla_rl.cli import evaluate
from vla_rl.cli.common import add_dry_run, dry_run, read_config
from vla_rl.runtime.job import start_job
from vla_rl.tracking import console
from vla_rl.training.grpo import train

add_options = add_dry_run


def run(arguments: Namespace) -> None:
    config = read_config(arguments)
    if arguments.command == "eval":
        return evaluate.score(config, arguments)
    if arguments.dry_run:
        return dry_run(config, "train")
    with start_job(config, "train") as job:
        try:
            train(job)
        finally:
            job.folder.draw_curve(f"GRPO on {config.env.suite.rpartition(':')[2]}")
    console.say(f"The checkpoints, results.json and learning_curve.png are in {job.folder.path}")
