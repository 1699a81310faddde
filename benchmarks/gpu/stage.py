"""The process of one stage, and what every stage can use."""

import faulthandler
import fcntl
import json
import os
import pkgutil
import shlex
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.utils.disk import write_whole
from vla_rl.utils.lifetime import after_this_process, die_with_parent

ROOT = Path(__file__).resolve().parents[2]


class Options(NamedTuple):
    device: str
    small: bool
    compile: bool = True
    peak_tflops: float | None = None


class Failed(Exception):
    """The message says what was wrong."""


class Skipped(Exception):
    """The message says why this machine cannot run the stage."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


class Context:
    def __init__(self, name: str, options: Options, output: Path, scratch: Path) -> None:
        """All stages share the folder `scratch`, which is deleted after the last."""
        self.name, self.options, self.output, self.scratch = name, options, output, scratch
        self._file = scratch / f"{name}.json"

    def record(self, **measurements: Any) -> None:
        """They reach the report even if the stage then fails or hangs."""
        print(json.dumps(measurements))
        self.save(measurements=self.saved().get("measurements", {}) | measurements)

    def save(self, **parts: Any) -> None:
        write_whole(self._file, json.dumps(self.saved() | parts))

    def saved(self) -> dict[str, Any]:
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def checkpoint(self, shape: str) -> Path:
        """One with random weights. Only the first stage that needs a shape writes it."""
        from benchmarks.shaped import write_checkpoint

        folder, partial = self.scratch / shape, self.scratch / f"{self.name}.partial"
        with (self.scratch / f"{shape}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                began = time.monotonic()
                partial.mkdir()
                write_checkpoint(partial, shape)
                partial.rename(folder)
                self.record(checkpoint_writing_seconds=time.monotonic() - began)
        return folder

    def vla_rl(self, *arguments: object) -> None:
        """Runs the command as a user would. Its output goes to the stage's log."""
        words = list(map(str, arguments))
        print("$ vla-rl", shlex.join(words))
        if code := subprocess.run([sys.executable, "-m", "vla_rl", *words], cwd=self.scratch).returncode:
            log = (self.output / f"{self.name}.log").read_text(errors="replace").strip().splitlines()
            raise Failed("\n".join([f"`vla-rl {words[0]}` exited with code {code}. Its last lines:", *log[-20:]]))


def read_metrics(run: Path) -> list[dict[str, Any]]:
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def main(parent: str, seconds: str, function: str, name: str, options: str, output: str, scratch: str) -> None:
    # Even if the runner is killed, nothing stays on the GPU.
    die_with_parent(int(parent))
    after_this_process('kill -s KILL -- "-$1"', str(os.getpid()))
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 3, 1))  # the log then shows where a stage hangs
    context = Context(name, Options(*json.loads(options)), Path(output), Path(scratch))
    try:
        pkgutil.resolve_name(function)(context)
        ending = {"status": "passed"}
    except Skipped as reason:
        ending = {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        reason = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
        ending = {"status": "failed", "reason": reason[:4000]}
    context.save(ending=ending)
    os._exit(0)  # NCCL and the compiler's workers can take long to shut down


if __name__ == "__main__":
    # By its own name, so that `Failed` and `Skipped` are the classes that the stages import.
    pkgutil.resolve_name("benchmarks.gpu.stage:main")(*sys.argv[1:])
