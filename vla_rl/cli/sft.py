"""Fine-tune a policy on demonstrations from the suite's scripted expert."""

from argparse import Namespace

from vla_rl.config.schema import Config
from vla_rl.runtime.job import start_job
from vla_rl.training.sft import fine_tune


def run(config: Config, arguments: Namespace) -> None:
    with start_job(config, "sft") as job:
        fine_tune(job)
