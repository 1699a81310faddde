"""Record episodes of a policy, or of the suite's scripted expert, as a LeRobot data set in output_dir."""

from argparse import Namespace

from vla_rl.cli.common import add_dry_run, dry_run
from vla_rl.config.recipe import load_config
from vla_rl.driver.recording import CollectJob
from vla_rl.driver.supervisor import run_job
from vla_rl.utils import console

add_options = add_dry_run


def run(arguments: Namespace) -> None:
    config = load_config(arguments.recipe, arguments.overrides)
    if arguments.dry_run:
        return dry_run(config, CollectJob.kind)
    folder = run_job(config, CollectJob)
    console.say(f"To learn from these episodes, give `vla-rl sft` demos.path={folder.path}")
