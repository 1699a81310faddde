"""Checks and a suite that go wrong as driver libraries do."""

import ctypes
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from vla_rl.envs.tabletop.suite import TabletopSuite
from vla_rl.utils.checks import Finding


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(f"fetching https://me:hunter22@proxy with {os.environ['HF_TOKEN']}", file=sys.stderr)
    ctypes.string_at(0)


def hang(pid_file, with_a_child=False):
    pid = subprocess.Popen(["sleep", "600"]).pid if with_a_child else os.getpid()
    Path(f"{pid_file}.partial").write_text(str(pid))
    Path(f"{pid_file}.partial").rename(pid_file)
    time.sleep(600)


def complain():
    os.write(2, b"[svulkan2] [error] OIDN Error: invalid handle\n")
    return Finding("ok", "Rendered a frame.")


class Hanging(TabletopSuite):
    def make_env(self, task, cameras):
        hang(os.environ["PID_FILE"])
