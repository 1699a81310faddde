"""The processes of a private Ray. When one dies the others follow, so the first has to be told from its echoes."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

import psutil

from vla_rl.runtime.postmortem import NATIVE_FRAME, excerpt, read_end
from vla_rl.utils.failures import Failure

# By the name of their logs, with what their command lines hold. Each dies with those before it.
_DAEMONS = {
    "gcs_server": r"^\S*gcs_server |/gcs_server --",
    "raylet": r"/raylet --",
    "dashboard_agent": r"^ray::DashboardAgent|dashboard/agent\.py",
    "runtime_env_agent": r"^ray::RuntimeEnvAgent|runtime_env/agent/main\.py",
}
_ECHO = r"\[.{23} [WEC] |The raylet fate shares|- The "  # what the raylet itself says when an agent dies
_ADVICE = (
    "`vla-rl doctor` tries Ray alone, and shows the limits on threads, files and memory that most often end it. "
    "See docs/troubleshooting.md."
)


class Daemons:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs = folder / "session_latest" / "logs"
        self._found: dict[str, psutil.Process] = {}
        self._earlier = set(psutil.Process().children())

    def first_death(self, phase: str) -> Failure | None:
        if len(self._found) < len(_DAEMONS):
            self._look()
        dead = [name for name in _DAEMONS if name in self._found and not _is_alive(self._found[name])]
        if not dead and len(self._found) == len(_DAEMONS):
            return None
        # The raylet's log names an agent that took it along, or that died before we saw it.
        agents = re.findall(r"Agent process with name (\w+) exited", read_end(self._logs / "raylet.out"))
        if not (name := next(iter(agents + dead), None)):
            return None
        log = self._complaints(name)
        pid = self._found[name].pid if name in self._found else None
        return Failure(f"Ray's {name}", "death", _cause(pid), phase, socket.gethostname(), pid, None, log, _ADVICE)

    def too_slow(self, name: str, seconds: float) -> Failure:
        pid = self._found[name].pid if name in self._found else None
        cause = f"was too slow: it had not started after {seconds:g} s"
        advice = "Install the environment on a local disk, or use a node that is less busy."
        return Failure(
            f"Ray's {name}", "hang", cause, "starting", socket.gethostname(), pid, None, self._complaints(name), advice
        )

    def early_log(self, name: str) -> Path:
        return self._folder / f"{name}.err"

    def end_all(self) -> None:
        """Ray would ask them first, and they are deaf to that. Workers die with the raylet."""
        for process in [*self._processes(), *self._found.values()]:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _complaints(self, name: str) -> str:
        """Its logs without their routine lines, their stack frames and their repeats."""
        python, native, stderr = (read_end(self._logs / f"{name}.{suffix}") for suffix in ("log", "out", "err"))
        lines = [line for line in python.splitlines() if "\tINFO " not in line]
        said = [*re.findall(r"^\[.{23} [WEC] .*", native, re.MULTILINE), *stderr.splitlines()]
        said += read_end(self.early_log(name)).splitlines()
        if name.endswith("agent") and not (lines or said):  # until it has logs of its own, it writes to the raylet's
            said = [line for line in read_end(self._logs / "raylet.err").splitlines() if not re.match(_ECHO, line)]
        lines += dict.fromkeys(line for line in said if not re.search(NATIVE_FRAME, line))
        return excerpt("\n".join(lines))

    def _look(self) -> None:
        for child in set(psutil.Process().children()) - self._earlier:
            with contextlib.suppress(psutil.Error):
                if child.name() in _DAEMONS and not _is_alive(child):  # it died at once, and has no command line left
                    self._found.setdefault(child.name(), child)
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if name := next((name for name, mark in _DAEMONS.items() if re.search(mark, command)), None):
                    self._found.setdefault(name, process)

    def _processes(self) -> list[psutil.Process]:
        """Our children that name this cluster's folder, and theirs."""
        processes = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if any(f"{self._folder}/" in word for word in child.cmdline()):
                    processes += [child, *child.children()]
        return processes


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _cause(pid: int | None) -> str:
    """Only a parent learns how a process ended, and the agents are the raylet's children."""
    with contextlib.suppress(ChildProcessError):
        if pid and (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)):
            if ended.si_code == os.CLD_EXITED:
                return f"exited with code {ended.si_status}"
            return f"was killed by {signal.Signals(ended.si_status).name}"
    return "died, which ends its whole node"
