"""Where a rank keeps the policy's records until the update: in memory up to a budget, and then on disk.

A record's cache never goes to disk. If memory has no room for it, the update computes it again.
"""

from __future__ import annotations

import math
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from vla_rl.errors import RunError
from vla_rl.utils.limits import GIB

if TYPE_CHECKING:
    from vla_rl.policy import Policy


@dataclass(frozen=True)
class Spilled:
    """Stands in for a record on disk, until its store is cleared."""

    file: IO[bytes]
    offset: int
    size: int


def recall(records: Sequence[Any]) -> list[Any]:
    # Safe to unpickle: the file never has a name, and holds only what this process wrote.
    return [pickle.loads(os.pread(r.file.fileno(), r.size, r.offset)) if isinstance(r, Spilled) else r for r in records]


class RecordStore:
    def __init__(self, budget_gib: float | None, cache_budget: float = 0) -> None:
        """Caches may take `cache_budget` bytes of the whole budget."""
        self._budget, self._cache_budget = math.inf if budget_gib is None else budget_gib * GIB, cache_budget
        self._held: Counter[int] = Counter()  # bytes in memory, by episode id
        self._cached: Counter[int] = Counter()  # the caches' part of those
        self._file: IO[bytes] | None = None

    def keep_with_cache(self, episode: int, record: Any, policy: Policy) -> Any:
        """As `keep`, but the record loses its cache unless that fits too."""
        if not (size := policy.cache_bytes(record)):
            return self.keep(episode, record)
        kept = self.keep(episode, policy.without_cache(record))
        room = min(self._cache_budget - self._cached.total(), self._budget - self._held.total())
        if isinstance(kept, Spilled) or size > room:
            return kept
        self._held[episode] += size
        self._cached[episode] += size
        return record

    def keep(self, episode: int, record: Any) -> Any:
        """The record itself, or what `recall` turns back into it."""
        if self._budget == math.inf:
            return record
        try:
            content = pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RunError(f"This policy's records cannot go to disk ({error}). Unset memory.trajectory_gib.") from None
        if self._held.total() + len(content) > self._budget:
            return self._spill(content)
        self._held[episode] += len(content)
        return record

    def forget(self, episode: int) -> None:
        del self._held[episode], self._cached[episode]  # a Counter allows a missing key

    def clear(self) -> None:
        self._held.clear()
        self._cached.clear()
        if self._file:
            self._file.close()
        self._file = None

    def _spill(self, content: bytes) -> Spilled:
        try:
            # Without a name, so the system frees it however the rank ends.
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.tell()
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Episodes past memory.trajectory_gib cannot be written in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or raise memory.trajectory_gib."
            ) from None
        return Spilled(self._file, offset, len(content))
