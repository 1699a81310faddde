"""Draw each method's mean learning curve over its seeds, with a band, as PDF, SVG or PNG."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.methods import add_presentation, add_runs, named_methods
from vla_rl.reports.plots.curves import AXES, SUCCESS
from vla_rl.reports.plots.figure import write_figure
from vla_rl.utils import console
from vla_rl.utils.text import one_line

_FILES = ["curves.pdf", "curves.svg"]


def add_arguments(parser: ArgumentParser) -> None:
    add_runs(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        action="append",
        help=f"a .pdf, .svg or .png file; give it once for each. Default: {' and '.join(_FILES)}",
    )
    parser.add_argument(
        "--x", choices=list(AXES), default="steps", help="training steps (the default), simulator steps or hours"
    )
    parser.add_argument("--metric", metavar="KEY", default=SUCCESS, help="a key of metrics.jsonl; default: %(default)s")
    parser.add_argument(
        "--smooth", metavar="N", type=int, default=1, help="average each run's last N values; default: %(default)s"
    )
    add_presentation(parser)


def run(arguments: Namespace) -> None:
    files = arguments.output or _FILES
    options = {name: getattr(arguments, name) for name in ("x", "metric", "smooth", "spread", "order")}
    for note in write_figure(arguments.runs, files, named_methods(arguments), **options):
        console.say(one_line(note))
    console.say(one_line(f"Wrote {' and '.join(files)}"))
