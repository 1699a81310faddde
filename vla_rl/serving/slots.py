"""The `--max-clients` slots. A client is evicted only if it is idle and a new client needs its slot."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

import numpy as np

from vla_rl.serving.connections import Connection

PAUSE_SECONDS = 10  # the longest gap between requests for which a robot still counts as active
_UPLOAD_BYTES_PER_SECOND = 64 * 1024  # a slower upload counts as idle


class Slot:
    def __init__(self, connection: Connection, deadline: asyncio.Timeout) -> None:
        self._connection, self.deadline = connection, deadline
        self.safe_until = time.monotonic()
        self.is_waiting = False  # for the model
        self.was_answered = False
        self.rng = np.random.default_rng(0)  # for this client's noise, so other clients never change its actions

    def received(self, size: int) -> None:
        self.safe_until = min(self.safe_until + size / _UPLOAD_BYTES_PER_SECOND, time.monotonic() + PAUSE_SECONDS)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """While the model computes an answer. An error does not protect the client from eviction."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False
        self.was_answered = self._connection.was_answered = True
        self.safe_until = time.monotonic() + PAUSE_SECONDS


class Slots:
    """A client has one request under way at a time, so the slots bound the queue and its memory."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.held: set[Slot] = set()

    def has_room(self) -> bool:
        return len(self.held) < self.count or bool(self._idle())

    @contextlib.asynccontextmanager
    async def hold(self, connection: Connection) -> AsyncIterator[Slot]:
        """Call `has_room` first. If the client is evicted, the block raises TimeoutError."""
        if len(self.held) >= self.count:
            # Clients that have never had an answer are evicted before a robot that pauses.
            self.evict(min(self._idle(), key=lambda slot: (slot.was_answered, slot.safe_until)))
        async with asyncio.timeout(None) as deadline:
            self.held.add(slot := Slot(connection, deadline))
            connection.has_slot = True
            try:
                yield slot
            finally:
                connection.has_slot = False
                self.held.discard(slot)

    def evict(self, slot: Slot) -> None:
        self.held.discard(slot)
        if not slot.deadline.expired():
            slot.deadline.reschedule(0)

    def _idle(self) -> list[Slot]:
        now = time.monotonic()
        return [slot for slot in self.held if not slot.is_waiting and slot.safe_until <= now]
