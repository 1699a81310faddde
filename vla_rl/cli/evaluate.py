"""Score a policy on the validation scenes, and on a sample of the training scenes."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.common import add_dry_run, dry_run, read_config
from vla_rl.config.schema import Config
from vla_rl.driver.evaluate import EvalJob, ValOnlyJob
from vla_rl.driver.supervisor import run_job
from vla_rl.utils import console


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--val-only", action="store_true", help="score the validation scenes alone")
    add_dry_run(parser)


def run(arguments: Namespace) -> None:
    score(read_config(arguments), arguments)


def score(config: Config, arguments: Namespace) -> None:
    if arguments.dry_run:
        return dry_run(config, EvalJob.kind)
    folder = run_job(config, ValOnlyJob if arguments.val_only else EvalJob)
    console.say(f"results.json and report.html are in {folder.path}")
