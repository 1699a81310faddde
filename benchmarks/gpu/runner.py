"""Runs the stages, each in its own process group and with a deadline."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.gpu.report import Report
from benchmarks.gpu.stage import ROOT, Context, Options

_CLEANUP_SECONDS = 10  # reserved after the last stage, to end its processes and delete the temporary files
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
_TIMED_OUT = {"status": "timed out", "reason": "Allow more time with --minutes, or run this stage alone."}


class Stage(NamedTuple):
    name: str
    function: str  # as module:name. It takes a `Context`, and fails by raising
    share: float  # of the time
    concurrent: bool = False  # it measures neither the GPU's speed nor its memory, so it can run beside others


def schedule(stages: Sequence[Stage], seconds: float) -> list[tuple[list[Stage], float]]:
    """The stages that run at once, each group with its deadline. The concurrent stages are the first group.

    All deadlines count from the same start, so the time that a group leaves goes to the next.
    """
    concurrent = [stage for stage in stages if stage.concurrent]
    groups = ([concurrent] if concurrent else []) + [[stage] for stage in stages if not stage.concurrent]
    ends = list(itertools.accumulate(max(stage.share for stage in group) for group in groups))
    usable = max(seconds - _CLEANUP_SECONDS, seconds / 2)
    return [(group, usable * (end / ends[-1])) for group, end in zip(groups, ends, strict=True)]


def run_stages(stages: Sequence[Stage], options: Options, output: Path, seconds: float) -> bool:
    """Writes the report and the logs to `output`. Returns whether no stage failed."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="vla-rl-gpu-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        report = Report(output, [stage.name for stage in stages], options, scratch)
        for group, end in schedule(stages, seconds):
            running: list[_Running] = []
            try:
                for stage in group:
                    running.append(_Running(stage, Context(stage.name, options, output, scratch), report, began + end))
                while running:
                    time.sleep(0.1)
                    running = [stage for stage in running if not stage.finish_if_due()]
            finally:
                for interrupted in running:
                    interrupted.finish({"status": "interrupted"})
    print(f"The report is {report.file}")
    return report.passed


class _Running:
    """A stage's process, from its start until its result is in the report."""

    def __init__(self, stage: Stage, context: Context, report: Report, deadline: float) -> None:
        self._context, self._report, self._deadline = context, report, deadline
        self._began = time.monotonic()
        allowed = max(deadline - self._began, 0)
        report.update(stage.name, status="running", allowed_seconds=round(allowed, 1))
        print(f"{stage.name}: running for at most {allowed:.0f} s", flush=True)
        request = [stage.function, stage.name, json.dumps(context.options), context.output, context.scratch]
        with (context.output / f"{stage.name}.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu.stage", *map(str, [os.getpid(), allowed, *request])],
                cwd=ROOT,
                env=os.environ | _OFFLINE | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish_if_due(self) -> bool:
        if (code := self._process.poll()) is not None:
            cause = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            self.finish({"status": "failed", "reason": f"The stage's process {cause}."})
        elif time.monotonic() > self._deadline:
            self.finish(_TIMED_OUT)
        else:
            return False
        return True

    def finish(self, ending: dict[str, str]) -> None:
        """`ending` is reported only if the stage has given none of its own."""
        self._kill()
        name, saved, seconds = self._context.name, self._context.saved(), time.monotonic() - self._began
        ending = saved.get("ending", ending)
        self._report.update(name, **ending, seconds=round(seconds, 1), measurements=saved.get("measurements", {}))
        print(f"{name}: {ending['status']} after {seconds:.0f} s. {ending.get('reason', '')}".strip(), flush=True)

    def _kill(self) -> None:
        """Ray's workers have groups of their own, and die with their parents. The next stage needs their memory."""
        descendants = psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            self._process.wait(2)
        psutil.wait_procs(descendants, timeout=3)
