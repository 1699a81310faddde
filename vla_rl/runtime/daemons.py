"""The processes of a private Ray. When one dies the others follow, so we have to find which died first."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

import psutil

from vla_rl.utils.failures import Failure, Kind, ProcessFailed
from vla_rl.utils.logs import NATIVE_FRAME, excerpt, read_end

# The name of each one's log, and a pattern for its command line. Each dies if one before it dies.
_DAEMONS = {
    "gcs_server": r"^\S*gcs_server |/gcs_server --",
    "raylet": r"/raylet --",
    "dashboard_agent": r"^ray::DashboardAgent|dashboard/agent\.py",
    "runtime_env_agent": r"^ray::RuntimeEnvAgent|runtime_env/agent/main\.py",
}
_RAYLET_LINES = r"\[.{23} [WEC] |The raylet fate shares|- The "  # what the raylet itself says when an agent dies
_ADVICE = (
    "`vla-rl doctor` tests Ray alone, and shows the limits on threads, files and memory that most often kill it. "
    "See docs/troubleshooting.md."
)


class Daemons:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs = folder / "session_latest" / "logs"
        self._found: dict[str, psutil.Process] = {}
        self._earlier = set(psutil.Process().children())

    def check(self, phase: str = "serving the job") -> None:
        if failure := self.first_death(phase):
            raise ProcessFailed(failure)

    def first_death(self, phase: str) -> Failure | None:
        if len(self._found) < len(_DAEMONS):
            self._look()
        dead = [name for name in _DAEMONS if name in self._found and not _is_alive(self._found[name])]
        if not dead and len(self._found) == len(_DAEMONS):
            return None
        # The raylet's log names an agent whose death killed the raylet, or that died before we saw it.
        agents = re.findall(r"Agent process with name (\w+) exited", read_end(self._logs / "raylet.out"))
        if not (name := next(iter(agents + dead), None)):
            return None
        return self._failure(name, "death", _cause(self._found.get(name)), phase, _ADVICE)

    def too_slow(self, name: str, seconds: float) -> Failure:
        advice = "Install the environment on a local disk, or use a node that is less busy."
        return self._failure(name, "hang", f"was too slow: it had not started after {seconds:g} s", "starting", advice)

    def early_log(self, name: str) -> Path:
        return self._folder / f"{name}.err"

    def end_all(self) -> None:
        """Ray would send SIGTERM first, which they block. Workers die with the raylet."""
        for process in [*self._processes(), *self._found.values()]:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _failure(self, name: str, kind: Kind, cause: str, phase: str, advice: str) -> Failure:
        pid = self._found[name].pid if name in self._found else None
        return Failure(f"Ray's {name}", kind, cause, phase, socket.gethostname(), pid, None, self._errors(name), advice)

    def _errors(self, name: str) -> str:
        """Its logs without their routine lines, their stack frames and their repeats."""
        python, native, stderr = (read_end(self._logs / f"{name}.{suffix}") for suffix in ("log", "out", "err"))
        lines = [line for line in python.splitlines() if "\tINFO " not in line]
        said = [*re.findall(r"^\[.{23} [WEC] .*", native, re.MULTILINE), *stderr.splitlines()]
        said += read_end(self.early_log(name)).splitlines()
        if name.endswith("agent") and not (lines or said):  # until it has logs of its own, it writes to the raylet's
            said = [
                line for line in read_end(self._logs / "raylet.err").splitlines() if not re.match(_RAYLET_LINES, line)
            ]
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


def _cause(process: psutil.Process | None) -> str:
    """Only a parent learns how a process ended, and the agents are the raylet's children."""
    with contextlib.suppress(ChildProcessError):
        if process and (ended := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)):
            if ended.si_code == os.CLD_EXITED:
                return f"exited with code {ended.si_status}"
            return f"was killed by {signal.Signals(ended.si_status).name}"
    return "died, which ends its whole node"
