"""Fine-tune a policy on the demonstrations at demos.path, or on those of the suite's scripted expert."""

from argparse import Namespace

from vla_rl.cli.common import add_dry_run, dry_run
from vla_rl.config.recipe import load_config
from vla_rl.driver.sft import SftJob
from vla_rl.driver.supervisor import run_job
from vla_rl.preflight.choosing import config_for_sft

add_options = add_dry_run


def run(arguments: Namespace) -> None:
    config = config_for_sft(load_config(arguments.recipe, arguments.overrides))
    if arguments.dry_run:
        return dry_run(config, SftJob.kind)
    run_job(config, SftJob)
