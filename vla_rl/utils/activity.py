"""What this worker is doing, in a file that outlives it. The file's age distinguishes a hang from long work."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

_file: int | None = None  # None outside a worker


class Activity(NamedTuple):
    phase: str = "starting"
    episode: dict[str, Any] | None = None
    age: float = float("inf")  # seconds since the last sign of life


class _BeatOnImport:
    """From a cold shared file system, importing torch can take minutes."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        beat()


def keep_in(file: Path) -> None:
    global _file
    with contextlib.suppress(OSError):  # a full disk only makes a failure report less detailed
        _file = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    note("starting")
    sys.meta_path.insert(0, _BeatOnImport())


def note(phase: str, episode: dict[str, Any] | None = None) -> None:
    if _file is not None:
        with contextlib.suppress(OSError):
            os.pwrite(_file, json.dumps([phase, episode]).encode() + b"\n", 0)


def beat() -> None:
    """A heartbeat: long work calls this whenever it makes progress."""
    if _file is not None:
        os.utime(_file)


def read_activity(file: Path) -> Activity:
    try:
        phase, episode = json.loads(file.read_bytes().partition(b"\n")[0])
        return Activity(phase, episode, time.time() - file.stat().st_mtime)
    except (OSError, ValueError):
        return Activity()
