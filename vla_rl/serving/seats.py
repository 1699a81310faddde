"""The places of `--max-clients`. A client loses its seat only if it is idle and a new client needs the seat."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from vla_rl.serving.connections import Connection

PAUSE_SECONDS = 10  # between the requests of a robot that is at work
_UPLOAD_RATE = 64 * 1024  # bytes per second, below which an upload counts as idle


class Seat:
    def __init__(self, connection: Connection, deadline: asyncio.Timeout) -> None:
        self._connection, self.deadline = connection, deadline
        self.safe_until = time.monotonic()
        self.is_waiting = False  # for the model
        self.was_answered = False

    def received(self, size: int) -> None:
        self.safe_until = min(self.safe_until + size / _UPLOAD_RATE, time.monotonic() + PAUSE_SECONDS)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For an answer. One that is an error earns the client nothing."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False
        self.was_answered = self._connection.was_answered = True
        self.safe_until = time.monotonic() + PAUSE_SECONDS


class Seats:
    """A client has one request under way at a time, so the seats bound the queue and its memory."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.held: set[Seat] = set()

    def has_room(self) -> bool:
        return len(self.held) < self.count or bool(self._idle())

    @contextlib.asynccontextmanager
    async def hold(self, connection: Connection) -> AsyncIterator[Seat]:
        """Ask `has_room` first. If the seat is taken away, the block is left with TimeoutError."""
        if len(self.held) >= self.count:
            # Those that have never had an answer go before a robot that pauses.
            self.take_away(min(self._idle(), key=lambda seat: (seat.was_answered, seat.safe_until)))
        async with asyncio.timeout(None) as deadline:
            self.held.add(seat := Seat(connection, deadline))
            connection.is_seated = True
            try:
                yield seat
            finally:
                connection.is_seated = False
                self.held.discard(seat)

    def take_away(self, seat: Seat) -> None:
        self.held.discard(seat)
        if not seat.deadline.expired():
            seat.deadline.reschedule(0)

    def _idle(self) -> list[Seat]:
        now = time.monotonic()
        return [seat for seat in self.held if not seat.is_waiting and seat.safe_until <= now]
