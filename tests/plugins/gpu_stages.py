"""Stages of benchmarks.gpu that end in each possible way."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

from benchmarks.gpu.stage import Skipped, require


def reads_the_report(context):
    report = json.loads((context.output / "gpu.json").read_text())
    context.record(seen={name: stage["status"] for name, stage in report["stages"].items()})


def fails(context):
    context.record(loss=float("nan"))
    require(False, f"{os.environ['MY_API_KEY']} in {Path.home()}/x and {context.scratch}/y on {socket.gethostname()}")


def runs_a_bad_command(context):
    context.vla_rl("train", "tabletop", "train.stepz=1")


def crashes(context):
    os.abort()


def skips(context):
    raise Skipped("No room.")


def hangs(context):
    child = subprocess.Popen(["sleep", "600"])
    context.record(child=child.pid)
    (context.output / "hanging").write_text(str(child.pid))
    time.sleep(600)
