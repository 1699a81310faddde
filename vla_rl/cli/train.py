"""Improve a policy with GRPO."""

from argparse import Namespace

from vla_rl.cli import evaluate
from vla_rl.cli.common import add_dry_run, dry_run, read_config
from vla_rl.driver.job import Job
from vla_rl.driver.supervisor import run_job
from vla_rl.driver.train import train
from vla_rl.protocols.naming import DEFAULT, name_protocol
from vla_rl.reports.plotting import draw_learning_curve
from vla_rl.runs.loggers import never_fatal
from vla_rl.utils import console

add_options = add_dry_run


def run(arguments: Namespace) -> None:
    config = read_config(arguments)
    if arguments.command == "eval":
        return evaluate.score(config, arguments)
    if arguments.dry_run:
        return dry_run(config, "train")
    folder = run_job(config, "train", _train_and_draw)
    console.say(f"The checkpoints, results.json and report.html are in {folder.path}")


def _train_and_draw(job: Job) -> None:
    try:
        train(job)
    finally:
        if (rows := job.folder.metrics.rows) and not job.stop.forced:
            with never_fatal("Drawing the learning curve"):
                title = f"GRPO on {job.config.env.suite.rpartition(':')[2]}"
                if (protocol := name_protocol(job.config, job.suite).name) != DEFAULT:
                    title += f" ({protocol} protocol)"
                draw_learning_curve(rows, title, job.folder.path / "learning_curve.png")
