"""The terminal. Results go to standard output, and progress to standard error."""

import contextlib
import sys
from typing import Any, TextIO

from tqdm import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}s, {elapsed} elapsed, {remaining} left"


class _LoggedBar(tqdm):
    """Whole lines for a log file, in place of redrawing."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            _write(str(self), sys.stderr)


def progress(name: str, total: int, unit: str, done: int = 0, brief: bool = False) -> tqdm:
    """A brief bar shows only if its work takes a while."""
    options: dict[str, Any] = {"total": total, "desc": name, "unit": unit, "initial": done}
    options |= {"leave": False, "smoothing": 0}
    if sys.stderr.isatty():
        return tqdm(**options, bar_format=_FORMAT, delay=2 if brief else 0, dynamic_ncols=True)
    return _LoggedBar(**options, bar_format=_FORMAT, delay=30 if brief else 0, mininterval=30, ncols=90, position=0)


def say(text: str) -> None:
    _write(text, sys.stdout)


def warn(text: str) -> None:
    _write(f"Warning: {text}", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    with contextlib.suppress(OSError):  # for streams that `streams.protect` has not replaced
        if sys.stderr.isatty():
            tqdm.write(text, stream)  # above the bars
        else:
            print(text, file=stream)
        stream.flush()
