"""Runs `vla-rl` in a new process, as a user would."""

import subprocess
import sys


def vla_rl(*arguments: object) -> str:
    """Returns what the command printed, and raises if it failed."""
    command = [sys.executable, "-m", "vla_rl", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
