"""A LIBERO task: one of the benchmark's, or the user's own BDDL file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError

from . import benchmark


@dataclass(frozen=True)
class Task:
    name: str
    instruction: str
    bddl: str  # the file's text
    suite: str | None = None  # None for a user's own, which has no stored starts

    def stored_starts(self) -> np.ndarray | None:
        return benchmark.initial_states(self.suite, self.name) if self.suite else None


def find_tasks(suite: str, bddl: str | os.PathLike[str] | None) -> list[Task]:
    names = benchmark.task_names(suite)
    if bddl is None:
        return [Task(n, benchmark.instruction(n), benchmark.bddl_file(suite, n).read_text(), suite) for n in names]
    path = expand_home(bddl)
    files = sorted(path.glob("[!.]*.bddl")) if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise InputError(f"There is no BDDL file at {path}. Name a .bddl file, or a folder of them.")
    return [_read(file) for file in files]


def _read(file: Path) -> Task:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file} as UTF-8 text: {error}") from None
    code = re.sub(r";.*", "", text)
    if code.count("(") != code.count(")"):
        raise InputError(f"{file} has {code.count('(')} opening brackets and {code.count(')')} closing ones.")
    for section in ("language", "goal"):
        if not re.search(rf"\(\s*:{section}\s+[^\s)]", code, re.IGNORECASE):
            raise InputError(f"{file} has no (:{section} ...) section, which a LIBERO task needs.")
    language = re.findall(r"\(\s*:language\s+([^)]*)\)", code, re.IGNORECASE)[0]
    return Task(file.stem, " ".join(language.split()), text)
