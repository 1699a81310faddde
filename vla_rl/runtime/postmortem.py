"""Diagnoses a worker that has failed or hung. These functions run on that node."""

import contextlib
import re
import signal
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from vla_rl.utils.activity import Activity, read_activity
from vla_rl.utils.logs import excerpt, read_end

DUMP_STACK = signal.SIGQUIT


class Identity(NamedTuple):
    node_id: str
    host: str
    pid: int
    born: float  # its start time, which distinguishes it from a later process with the same pid
    stderr: Path
    oom_kills: int  # the node's count when the process started

    @property
    def activity_file(self) -> Path:
        return self.stderr.with_name(f"vla-rl-{self.pid}.doing")


class Condition(NamedTuple):
    activity: Activity = Activity()
    log: str = ""
    stopped: bool = False
    oom_kills: int = 0  # on the node, in the process's lifetime


def examine(identity: Identity, dump_stack: bool = False) -> Condition:
    stopped = False
    with contextlib.suppress(psutil.Error):
        process = _find(identity)
        stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        if dump_stack and not stopped:
            process.send_signal(DUMP_STACK)
            time.sleep(0.3)
    log = excerpt(read_end(identity.stderr))
    return Condition(read_activity(identity.activity_file), log, stopped, oom_kills() - identity.oom_kills)


def end(identity: Identity) -> None:
    """Ray asks a worker to exit, which a hung one never does."""
    with contextlib.suppress(psutil.Error):
        _find(identity).kill()


def workers_dead_at_start(logs: Path) -> set[int]:
    """The pids of workers that ended before they registered with Ray. Ray itself waits minutes for those."""
    started = map(int, re.findall(r"Started worker process with pid (\d+)", read_end(logs / "raylet.out")))
    return {pid for pid in started if not psutil.pid_exists(pid) and not any(logs.glob(f"worker-*-{pid}.err"))}


def oom_kills() -> int:
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0


def cause_of_death(condition: Condition) -> str:
    if found := re.search(r"\*\*\* (SIG\w+) received|Fatal Python error: (.+)", condition.log):
        return f"was killed by {found[1]}" if found[1] else f"crashed: {found[2]}"
    if condition.oom_kills > 0:
        return "was killed by SIGKILL, and the kernel has run out of memory on its node since it started"
    return "was killed by SIGKILL, or called _exit: nothing else leaves no trace"


def _find(identity: Identity) -> psutil.Process:
    process = psutil.Process(identity.pid)
    if abs(process.create_time() - identity.born) > 5:  # the clock may have been set since
        raise psutil.NoSuchProcess(identity.pid)
    return process
