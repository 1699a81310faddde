"""Runs the stages one after another, each in its own process group and with a deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.gpu.report import Report
from benchmarks.gpu.stage import ROOT, Context, Options

_CLEANUP_SECONDS = 10  # kept from the last stage, to end its processes and delete the temporary files
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}


class Stage(NamedTuple):
    name: str
    function: str  # as module:name. It takes a `Context`, and fails by raising
    share: float  # of the time


def deadlines(stages: Sequence[Stage], seconds: float) -> list[float]:
    """When each stage must have ended, in seconds from the start of the first. So spare time goes to the next one."""
    usable, total = max(seconds - _CLEANUP_SECONDS, seconds / 2), sum(stage.share for stage in stages)
    return [usable * sum(stage.share for stage in stages[: i + 1]) / total for i in range(len(stages))]


def run_stages(stages: Sequence[Stage], options: Options, output: Path, seconds: float) -> bool:
    """Writes the report and the logs to `output`. Returns whether no stage failed."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="vla-rl-gpu-", ignore_cleanup_errors=True) as scratch:
        report = Report(output, [stage.name for stage in stages], options, Path(scratch))
        for stage, deadline in zip(stages, deadlines(stages, seconds), strict=True):
            context, started = Context(stage.name, options, output, Path(scratch)), time.monotonic()
            allowed = max(began + deadline - started, 0)
            report.update(stage.name, status="running", allowed_seconds=round(allowed, 1))
            print(f"{stage.name}: running for at most {allowed:.0f} s", flush=True)
            ending = {"status": "interrupted"}
            try:
                ending = _run(stage, context, allowed)
            finally:
                took = round(time.monotonic() - started, 1)
                report.update(stage.name, **ending, seconds=took, measurements=context.saved().get("measurements", {}))
            print(
                f"{stage.name}: {ending['status']} after {took:.0f} s. {ending.get('reason', '')}".strip(), flush=True
            )
    print(f"The report is {report.file}")
    return report.passed


def _run(stage: Stage, context: Context, seconds: float) -> dict[str, Any]:
    """Returns the status and, unless the stage passed, the reason."""
    request = [stage.function, stage.name, json.dumps(context.options), context.output, context.scratch]
    with (context.output / f"{stage.name}.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.stage", *map(str, [os.getpid(), seconds, *request])],
            cwd=ROOT,
            env=os.environ | _OFFLINE | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return {"status": "timed out", "reason": "Allow more time with --minutes, or run this stage alone."}
    finally:
        _end_group(process)
    cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    return context.saved().get("ending") or {"status": "failed", "reason": f"The stage's process {cause}."}


def _end_group(leader: subprocess.Popen[bytes]) -> None:
    """Ray's workers have groups of their own, and die with their parents. The next stage needs their GPU memory."""
    family = []
    if leader.poll() is None:
        family = psutil.Process(leader.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
        leader.wait(2)
    psutil.wait_procs(family, timeout=3)
