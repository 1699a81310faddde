"""The report on a process that failed: who, where, how, and what to try."""

import os
import re
import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vla_rl.errors import RunError

Kind = Literal["exception", "death", "hang", "nan", "leak"]
# Whole words of a variable's name, so that AUTH is not found in GIT_AUTHOR_NAME, nor TOKEN in TOKENIZERS_PARALLELISM.
_SECRET_NAME = re.compile(
    r"(KEYS?|TOKENS?|SECRETS?|PASS(WORD|WD|PHRASE|CODE)?|_PWD|_PAT|CREDENTIALS?|AUTH|AUTHORIZATION|COOKIES?)\d*(_|$)"
)
# These describe a secret or say where it is, or mean another kind of key or token.
_ORDINARY_NAME = re.compile(
    r"_(FILE|PATH|DIR|SOCK|MODE|TYPE|METHOD|BACKEND|NAME|USER|USERNAME|HOST|LEN|LENGTH)$|BYPASS"
    r"|(NORM|STATS|DATASET|TASK|IMAGE|CAMERA|ACTION|STATE|PUBLIC)_?KEYS?$|(^|_)(MAX|NUM)_.*TOKENS"
)
# Secrets that are known by their position or form, since they may come from a file and not from a variable.
_SECRET_IN_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?:(?<=Bearer )|(?<=Api-Key ))[\w.~+/=-]{16,}|\bhf_[A-Za-z0-9]{30,}"
    r"|(?:(?<=[?&]token=)|(?<=[?&]api_key=)|(?<=[?&]access_token=))[\w.~%+/=-]+"
)
_SHORTEST_SECRET = 6  # shorter values are switches, such as USE_AUTH=false


@dataclass(frozen=True)
class Failure:
    process: str  # "rank 1"
    kind: Kind
    cause: str  # completes a sentence after `process`: "was killed by SIGSEGV"
    phase: str  # follows "while": "updating the weights"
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
    """A rank died, hung or lost the others. Restarting the ranks may help."""


class SimulatorBroken(ProcessFailed):
    """Replacing an env actor does not help. The ranks still work, and can still save."""


class SimulatorFault(Exception):
    """Raised in an env actor whose simulator runs, and can no longer be trusted."""

    def __init__(self, kind: Kind, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause = kind, cause


def without_secrets(text: str) -> str:
    """Libraries print keys and URLs into their errors, and reports get pasted into bug trackers."""
    secrets = [value for name, value in os.environ.items() if _is_secret(name.upper(), value)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _SECRET_IN_TEXT.sub("***", text)


def _is_secret(name: str, value: str) -> bool:
    if len(value) < _SHORTEST_SECRET or not _SECRET_NAME.search(name) or _ORDINARY_NAME.search(name):
        return False
    # GOOGLE_APPLICATION_CREDENTIALS, for one, names a file. Path.exists raises on a value that is too long for a path.
    return not (value.startswith("/") and os.path.exists(value))  # noqa: PTH110
