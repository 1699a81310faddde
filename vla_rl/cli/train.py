"""Improve a policy with GRPO."""

from argparse import Namespace

from vla_rl.config.schema import Config
from vla_rl.runtime.job import start_job
from vla_rl.tracking import console
from vla_rl.training.grpo import train


def run(config: Config, arguments: Namespace) -> None:
    with start_job(config, "train") as job:
        try:
            train(job)
        finally:
            job.folder.draw_curve(f"GRPO on {config.env.suite}")
    console.say(f"The checkpoints, results.json and learning_curve.png are in {job.folder.path}")
