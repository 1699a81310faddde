"""The part of a process's log that explains its failure."""

import itertools
import re
from pathlib import Path

# Lines that say nothing of the cause. Ray logs each native frame twice.
NOISE = (
    r"^:(job_id|actor_name|task_name):|^Extension modules:|logging\.cc:\d+: (?!Unhandled)|\(unknown\)\s+\(unknown\)$"
    r"|@ +0x\w+ +\d+ +\(unknown\)$|<frozen importlib|/ray/(_private|util)/|python/ray/|/vla_rl/runtime/ray_worker\.py"
    r"|^ ?\S*/ray/\S*\(\S*\+0x\w+\) ?\[0x|^\*\*\* StackTrace Information"
)
NATIVE_FRAME = r"^\s*(PC: )?@ +0x\w+ |^ ?\S*\(\S*\+0x\w+\) ?\[0x\w+\]|^\S* ?\[0x\w+\]"
# What stands before the cause in each of Ray's failed checks, and the frame that follows an exception on its line.
_BOILERPLATE = r" ?An unexpected system state has occurred\..*? to fix it\. |(?<=\S) \S+\(\+0x\w+\) \[0x.*"
_LINES, _FRAMES, _NATIVE_FRAMES, _WIDTH = 14, 8, 3, 300


def read_end(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - (1 << 16), 0))
            return stream.read().decode(errors="replace")
    except OSError:
        return ""


def excerpt(log: str) -> str:
    """The informative lines at the end of a log. A crash dump lists the innermost call first, so its top is kept."""
    informative = (line for line in log.splitlines() if line.strip() and not re.search(NOISE, line))
    lines = []
    # A native stack comes after the line with the cause, and must not push that out.
    for native, run in itertools.groupby(informative, lambda line: bool(re.search(NATIVE_FRAME, line))):
        kept = itertools.islice(run, _NATIVE_FRAMES if native else None)
        lines += [re.sub(_BOILERPLATE, "", line)[:_WIDTH] for line in kept]
    dumps = [i for i, line in enumerate(lines) if "(most recent call first)" in line]
    if not dumps:
        return "\n".join(lines[-_LINES:])
    before = [line for line in lines[: dumps[-1]] if not re.match(r'  File ".*", line \d+ in |Thread 0x', line)]
    return "\n".join(before[-_LINES:] + lines[dumps[-1] : dumps[-1] + 1 + _FRAMES])
