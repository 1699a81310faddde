"""A file of one JSON object per line, which a crash or a full disk cannot corrupt."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vla_rl.errors import InputError, unknown_version
from vla_rl.utils import console
from vla_rl.utils.disk import write_whole

FORMAT_VERSION = 1
Row = dict[str, Any]


class JsonLines:
    """The rows stay in memory too, so that a later write can make up for one that fails."""

    def __init__(self, file: Path) -> None:
        self.file = file
        *lines, partial = file.read_bytes().split(b"\n") if file.is_file() else [b""]
        self.rows = [self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()]
        self._stale = bool(partial)

    def append(self, row: Row) -> None:
        self.rows.append({**row, "format_version": FORMAT_VERSION})
        was_stale = self._stale
        try:
            if self._stale:
                return self.flush()
            self._stale = True  # until the line is complete
            with self.file.open("a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
            self._stale = False
        except OSError as error:
            if not was_stale:
                console.warn(f"Cannot write {self.file} ({error.strerror}). Its lines are kept, and written later.")

    def keep(self, wanted: Callable[[Row], bool]) -> None:
        if len(kept := list(filter(wanted, self.rows))) < len(self.rows):
            self.rows, self._stale = kept, True

    def flush(self) -> None:
        """Raises OSError if the file cannot be brought up to date."""
        if self._stale:
            write_whole(self.file, "".join(json.dumps(row) + "\n" for row in self.rows))
            self._stale = False

    def _parse(self, line: bytes, number: int) -> Row:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or not isinstance(row.get("step"), int):
            raise InputError(f"{self.file}, line {number} is damaged. Remove that line.")
        if row.get("format_version") != FORMAT_VERSION:
            raise unknown_version(self.file)
        return row
