"""The account of a process that failed: who, where, how, and what to try."""

import os
import re
import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vla_rl.errors import RunError

Kind = Literal["exception", "death", "hang", "nan", "leak"]
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false


@dataclass(frozen=True)
class Failure:
    process: str  # "rank 1"
    kind: Kind
    cause: str  # goes on from `process`: "was killed by SIGSEGV"
    phase: str  # goes on from "while": "updating the weights"
    node: str = ""
    pid: int | None = None
    episode: dict[str, Any] | None = None  # id, split, task, name, trial
    log: str = ""
    advice: str = ""

    @property
    def scene(self) -> str:
        return "task {task} ({name}), {split} trial {trial}".format_map(self.episode) if self.episode else ""

    @property
    def headline(self) -> str:
        where = f"while {self.phase} {self.scene}".rstrip()
        return without_secrets(f"{self.process[0].upper()}{self.process[1:]}, {where}, {self.cause}")

    def __str__(self) -> str:
        lines = [self.headline]
        if self.node:
            lines.append(f"  Node: {self.node}" + (f", pid {self.pid}" if self.pid else ""))
        if self.log:
            lines += ["  Its last lines:", textwrap.indent(self.log, "    | ", lambda _: True)]
        if self.advice:
            lines.append(f"  Try: {self.advice}")
        return without_secrets("\n".join(lines))

    def as_row(self) -> dict[str, Any]:
        return {key: without_secrets(v) if isinstance(v, str) else v for key, v in asdict(self).items()}


class ProcessFailed(RunError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class RankLost(ProcessFailed):
    """A rank died, hung or lost the others. New ranks may well get further."""


class SimulatorBroken(ProcessFailed):
    """Replacing an env actor does not help. The ranks are sound, and can still save."""


class SimulatorFault(Exception):
    """Raised in an env actor whose simulator runs, and can no longer be trusted."""

    def __init__(self, kind: Kind, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause = kind, cause


def without_secrets(text: str) -> str:
    """Libraries print keys and URLs into their errors, and reports get pasted into bug trackers."""
    secrets = [v for name, v in os.environ.items() if _SECRET_NAME.search(name) and len(v) >= _SHORTEST_SECRET]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(?<=://)[^/\s]+@", "***@", text)
