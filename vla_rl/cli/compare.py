"""Pair two evaluations episode by episode, and test whether they differ."""

import json
from argparse import SUPPRESS, ArgumentParser, Namespace

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.reports.comparison import compare, format_comparison
from vla_rl.reports.runs import read_run
from vla_rl.utils import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=expand_home, help="the baseline: a run folder or a results file")
    parser.add_argument("b", metavar="B", type=expand_home, help="the other run. Differences are B minus A")
    parser.add_argument("more", nargs="*", default=[], help=SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print JSON, with every episode whose outcome changed")


def run(arguments: Namespace) -> None:
    if arguments.more:
        raise InputError(
            f"compare takes exactly two runs, and was given {2 + len(arguments.more)}. To see more side by side, use "
            "`vla-rl table` or `vla-rl report`."
        )
    comparison = compare(*(read_run(path, str(path)) for path in (arguments.a, arguments.b)))
    console.say(json.dumps(comparison, indent=1) if arguments.json else format_comparison(comparison))
