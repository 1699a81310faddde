"""A check runs in a process of its own, so that a library that crashes or hangs is a finding like any other."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Literal, NamedTuple

from vla_rl.errors import InputError, MachineError, RunError
from vla_rl.utils.lifetime import die_with_parent
from vla_rl.utils.logs import excerpt

Status = Literal["ok", "warning", "failed", "absent"]
# Python would import from the working folder, which may be a checkpoint's.
_CHILD = "import sys; sys.path[:] = filter(None, sys.path); from vla_rl.utils.checks import serve; serve(*sys.argv[1:])"


class Finding(NamedTuple):
    status: Status
    detail: str
    fix: str = ""
    log: str = ""  # the end of what the check's process printed

    def __str__(self) -> str:
        fix = "" if self.fix in self.detail else f" {self.fix}"
        return "\n".join(filter(None, [self.detail + fix, self.log]))


@dataclass(frozen=True)
class Check:
    """`function` is given as `module:name`. It returns a `Finding`, or raises `MachineError` for what is absent."""

    name: str
    function: str
    fix: str  # for a failure that does not name its own fix
    arguments: tuple[Any, ...] = ()  # JSON values only
    environment: Mapping[str, str] = field(default_factory=dict)
    deadline: float = 120  # seconds; imports from a shared file system are slow
    required: bool = True  # if not, what it checks may be absent
    renders: bool = False  # if so, the doctor keeps the GPU busy meanwhile
    alarms: Mapping[str, str] = field(default_factory=dict)  # text in the output that means failure, and its fix
    python: str | None = None  # the interpreter, if it is not ours

    def run(self) -> Finding:
        # Files and not pipes, which a grandchild could hold open.
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as output:
            ending = self._run_child(answer, output)
            answer.seek(0)
            output.seek(0)
            written, printed = answer.read(), output.read().decode(errors="replace").strip()
        finding = Finding("failed", ending) if ending else Finding(*json.loads(written))
        alarms = [(line, fix) for line in printed.splitlines() for text, fix in self.alarms.items() if text in line]
        if alarms and finding.status in ("ok", "warning"):
            line, fix = alarms[0]
            finding = Finding("failed", f"{finding.detail} But it printed: {line.strip()}", fix)
        if finding.status == "absent" and self.required:
            finding = finding._replace(status="failed")
        elif finding.status == "failed":
            finding = finding._replace(log=excerpt(printed))
        return finding if finding.status == "ok" else finding._replace(fix=finding.fix or self.fix)

    def _run_child(self, answer: IO[bytes], output: IO[bytes]) -> str:
        """What went wrong, if the child did not answer."""
        request = [str(os.getpid()), str(answer.fileno()), self.function, json.dumps(self.arguments)]
        try:
            child = subprocess.Popen(
                [self.python or sys.executable, "-X", "faulthandler", "-u", "-c", _CHILD, *request],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[answer.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            return f"The {self.name} check could not start: {error.strerror}. See `ulimit -u` and `ulimit -n`."
        try:
            code = child.wait(self.deadline)
        except subprocess.TimeoutExpired:
            return f"The {self.name} check hung, and was ended after {self.deadline:g} s."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver may never end
                child.wait(5)
        if code < 0:
            return f"The {self.name} check died of signal {-code} ({signal.strsignal(-code)})."
        answered = code == 0 and os.fstat(answer.fileno()).st_size
        return "" if answered else f"The {self.name} check exited with code {code} and no answer."


def serve(parent: str, answer: str, function: str, arguments: str) -> None:
    """The child's side."""
    die_with_parent(int(parent))
    try:
        finding = pkgutil.resolve_name(function)(*json.loads(arguments))
    except (InputError, RunError) as error:
        finding = Finding("absent" if isinstance(error, MachineError) else "failed", str(error))
    except Exception as error:
        traceback.print_exc()
        finding = Finding("failed", f"{type(error).__name__}: {error}")
    os.write(int(answer), json.dumps(finding).encode())
    os._exit(0)  # graphics libraries can crash in their exit handlers
