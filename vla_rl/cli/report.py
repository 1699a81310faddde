"""Write one offline HTML page about runs: curves, success per task, time, faults and videos."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.reports.pages.report import VIDEO_MIB, write_page
from vla_rl.reports.pages.writing import check_writable
from vla_rl.reports.runs import read_runs
from vla_rl.runs.folder import PAGE
from vla_rl.utils import console, disk

_MOST_VIDEO_MIB = 500  # browsers give up on larger pages


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=expand_home, help="run folders; several are overlaid")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=expand_home, help="default: RUN/report.html, for several ./report.html"
    )
    parser.add_argument(
        "--video-mib", metavar="N", type=float, default=VIDEO_MIB, help="MiB of videos to embed; default: %(default)s"
    )


def run(arguments: Namespace) -> None:
    if not 0 <= arguments.video_mib <= _MOST_VIDEO_MIB:
        raise InputError(f"--video-mib should be from 0 to {_MOST_VIDEO_MIB}.")
    runs = read_runs(arguments.runs)
    beside = runs[0].path if len(runs) == 1 and runs[0].path.is_dir() else Path()
    file = check_writable(arguments.output or beside / PAGE, PAGE, "report")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_page(runs, file, arguments.video_mib)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {disk.reason(error)}. Choose another file with --output.") from None
    for damage in (damage for run in runs for damage in run.damage):
        console.warn(f"Left out of the page: {damage}")
    console.say(f"Wrote {file} ({file.stat().st_size / 1e6:.2f} MB)")
