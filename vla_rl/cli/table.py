"""Print a table of methods by suites, with the mean and its spread over seeds."""

import sys
from argparse import ArgumentParser, Namespace

from vla_rl.cli.methods import add_presentation, add_runs, named_methods
from vla_rl.errors import RunError
from vla_rl.reports.tables.markup import FORMATS
from vla_rl.reports.tables.table import make_table
from vla_rl.utils import console
from vla_rl.utils.text import one_line

_LAYOUTS = {
    "transpose": "a row for each suite, and a column for each method",
    "tasks": "a row for each task, and a column for each method",
    "each": "a row for each run, and their mean",
    "generalisation": "a row for each group of tasks and each kind of shift, with its change in training",
}


def add_arguments(parser: ArgumentParser) -> None:
    add_runs(parser)
    parser.add_argument("--format", choices=list(FORMATS), default="markdown", help="default: %(default)s")
    add_presentation(parser)
    layouts = parser.add_mutually_exclusive_group()
    for name, summary in _LAYOUTS.items():
        layouts.add_argument(f"--{name}", dest="layout", action="store_const", const=name, help=summary)
    parser.set_defaults(layout="methods")


def run(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("format", "layout", "spread", "order")}
    table = make_table(arguments.runs, named_methods(arguments), **options)
    console.say(table.text)
    if arguments.format == "csv":
        for note in table.notes:
            print(one_line(note), file=sys.stderr)
    if not table.is_whole:
        raise RunError("Some runs have no final score, and are missing from the table. Its notes name them.")
