"""Accepts connections, and closes the least useful one when there is no room for another."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from vla_rl.utils import console

HEADER_SECONDS = 10
_SPARE = 1024  # connections beyond those of the clients that are being served
_OWN_FILES = 32  # that the process may still open for itself


@dataclass
class Connection:
    socket: socket.socket
    transport: asyncio.Transport
    last_active: float = field(default_factory=time.monotonic)
    sent_headers: bool = False  # the complete headers of a request
    was_answered: bool = False  # it has been given actions
    has_slot: bool = False


class Connections:
    def __init__(self, clients: int) -> None:
        """Raises the limit on open files to what that many clients need, up to the hard limit."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        taken = psutil.Process().num_fds() + _OWN_FILES
        limit = max(soft, min(taken + clients + _SPARE, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        self.capacity = max(min(limit - taken, clients + _SPARE), 2)
        # Some connections stay free for new clients and for /healthz.
        self.clients = min(clients, max(self.capacity * 3 // 4, self.capacity - _SPARE))
        self._open: dict[asyncio.BaseTransport | None, Connection] = {}
        self._warned = False

    async def accept(self, listening: socket.socket, protocol: Callable[[], asyncio.BaseProtocol]) -> None:
        """Runs until it is cancelled. asyncio's own server would accept until file descriptors run out."""
        loop = asyncio.get_running_loop()
        listening.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listening)
            except OSError:  # out of file descriptors
                self._close_one()
                await asyncio.sleep(0.05)
                continue
            self._open = {key: one for key, one in self._open.items() if one.socket.fileno() >= 0}
            if len(self._open) >= self.capacity:
                self._close_one()
            with contextlib.suppress(OSError):  # the client has left already
                transport, _ = await loop.connect_accepted_socket(protocol, accepted)
                connection = self._open[transport] = Connection(accepted, transport)
                loop.call_later(HEADER_SECONDS, _close_if_silent, connection)

    def of(self, transport: asyncio.Transport | None) -> Connection:
        if transport not in self._open:
            raise ConnectionResetError("The connection was closed.")
        return self._open[transport]

    def note_request(self, transport: asyncio.Transport | None) -> None:
        connection = self.of(transport)
        connection.sent_headers, connection.last_active = True, time.monotonic()

    def abort_all(self) -> None:
        for connection in self._open.values():
            connection.transport.abort()

    def _close_one(self) -> None:
        if idle := [one for one in self._open.values() if not one.has_slot]:
            self._open.pop(min(idle, key=lambda one: (one.was_answered, one.last_active)).transport).transport.abort()
        if not self._warned:
            self._warned = True
            console.warn(f"{self.capacity} connections are open. Idle ones are closed to make room for new ones.")


def _close_if_silent(connection: Connection) -> None:
    if not connection.sent_headers:
        connection.transport.abort()
