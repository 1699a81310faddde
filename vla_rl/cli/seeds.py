"""Screen RoboTwin's scene seeds in parallel, and write a list for env.train_seeds or env.eval_seeds."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.config.recipe import changed, load_config
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.protocols.naming import choose_protocol
from vla_rl.suite import open_suite


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, help="the JSON file; other tasks in it are kept")
    parser.add_argument("--count", type=int, default=100, help="seeds to find (default: 100)")
    parser.add_argument(
        "--split", choices=["train", "validation"], default="validation", help="whose range of seeds to search"
    )
    parser.add_argument("--first", type=int, help="the seed to start from, in place of the split's first")
    parser.add_argument("--workers", type=int, help="processes (default: one a core, up to 8, as memory allows)")


def run(arguments: Namespace) -> None:
    if (
        arguments.count < 1
        or (arguments.workers is not None and arguments.workers < 1)
        or not 0 <= (arguments.first or 0) < 2**32
    ):
        raise InputError("--count and --workers must be 1 or more, and --first from 0 to 2**32 - 1.")
    config = load_config(arguments.recipe, arguments.overrides)
    suite = open_suite(changed(config, choose_protocol(config, open_suite(config.env), None)).env)
    workers = arguments.workers or 0  # the suite then chooses
    suite.screen_seeds(arguments.split, arguments.first, arguments.count, workers, expand_home(arguments.output))
