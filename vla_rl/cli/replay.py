"""Run a run's evaluated episodes again, and write an offline page with their videos, inputs and actions."""

from argparse import ArgumentParser, Namespace
from typing import get_args

from vla_rl.config.recipe import parse_overrides
from vla_rl.config.shifts import SHIFT_KINDS
from vla_rl.driver.replay import LIMIT, replay
from vla_rl.suite import Scenes
from vla_rl.utils import console


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run of train, sft or eval, or one of its results files")
    add("overrides", metavar="key=value", nargs="*", default=[], help="overrides the run's settings")
    add("--task", metavar="T", help="only this task, by index or name")
    add("--trial", metavar="N", type=int, help="only this trial, from 0")
    add("--failures", action="store_true", help="only the episodes that failed in the evaluation")
    add("--shift", metavar="KIND", choices=SHIFT_KINDS, help=f"the scenes under a shift: {', '.join(SHIFT_KINDS)}")
    add("--split", choices=get_args(Scenes), default="validation", help="default: validation, the scored scenes")
    add(
        "--checkpoint",
        metavar="C",
        action="append",
        default=[],
        help="start, best, last, a step, or another run or checkpoint. Repeat it to compare. Default: the scored one",
    )
    add("--limit", metavar="N", type=int, default=LIMIT, help="the most scenes; default: %(default)s")
    add("-o", "--output", metavar="FILE", help="default: a file in RUN/replays")


def run(arguments: Namespace) -> None:
    options = ("task", "trial", "failures", "shift", "split", "limit", "output")
    file = replay(
        arguments.run,
        checkpoints=arguments.checkpoint,
        overrides=parse_overrides(arguments.overrides),
        **{name: getattr(arguments, name) for name in options},
    )
    console.say(f"Wrote {file} ({file.stat().st_size / 1e6:.2f} MB)")
