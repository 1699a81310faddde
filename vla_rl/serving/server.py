"""One port for openpi's websocket and OpenVLA's POST /act. The event loop only moves bytes; threads do the rest."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np
from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.typedefs import Handler

from vla_rl.errors import InputError, RunError
from vla_rl.serving import access
from vla_rl.serving.batcher import Batcher, Query
from vla_rl.serving.connections import Connections
from vla_rl.serving.protocols import Protocols, Request
from vla_rl.serving.slots import Slot, Slots
from vla_rl.utils import console, limits

if TYPE_CHECKING:
    from vla_rl.policy import Policy

_UPLOAD_SECONDS = 60
_DRAIN_SECONDS = 8  # which leaves the process time to exit within 10
_CLOSING_SECONDS = 1
_STUCK_SECONDS = 60
_STOPPING = "The server is stopping."
_READING_THREADS = 4
_ERROR_LENGTH = 500  # an error may quote the request
_ERRORS_SHOWN = 100


@dataclass(frozen=True)
class Options:
    max_batch: int
    max_clients: int
    max_request_bytes: int
    instruction: str | None = None
    key: str | None = field(default=None, repr=False)


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, policy: Policy, options: Options) -> None:
        self._options, self._policy = options, policy
        self._protocols = Protocols(policy, options.instruction)
        self.batcher = Batcher(self._act, options.max_batch)
        self._readers = ThreadPoolExecutor(_READING_THREADS, "reader")
        self._connections = Connections(options.max_clients)
        self._slots = Slots(self._connections.clients)
        if self._slots.count < options.max_clients:
            console.warn(f"the limit on open files allows only {self._slots.count} clients. Raise `ulimit -n`.")
        self._requests: set[asyncio.Task[Any]] = set()
        self._stopping = False
        self._shown: set[str] = set()
        self.answered = self.refused = 0

    @contextlib.asynccontextmanager
    async def serving(self, reserved: socket.socket) -> AsyncIterator[None]:
        """On leaving, the requests that have arrived are still answered."""
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/healthz", self._health)
        app.router.add_post("/act", self._openvla)
        app.router.add_route("*", "/{path:.*}", self._openpi)
        silent = logging.Logger("aiohttp", logging.CRITICAL)  # it quotes broken headers, and one may hold the key
        runner = web.AppRunner(
            app, access_log=None, logger=silent, auto_decompress=False, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        assert runner.server
        access.listen(reserved)
        batching = asyncio.create_task(self.batcher.run())
        accepting = asyncio.create_task(self._connections.accept(reserved, runner.server))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            reserved.close()
            await self._finish_requests()
            self._connections.abort_all()
            await runner.cleanup()
            batching.cancel()
            await asyncio.wait([batching])
            self._readers.shutdown(cancel_futures=True)

    def _act(self, batch: Sequence[Query]) -> list[np.ndarray]:
        """As in an evaluation, so only the actions that are to be executed."""
        observations, rngs = zip(*batch, strict=True)
        return [decision.actions for decision in self._policy.decide(observations, rngs)]

    async def _finish_requests(self) -> None:
        self._stopping = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._requests:
                    for slot in [slot for slot in self._slots.held if not slot.is_waiting]:
                        self._slots.evict(slot)
                    await asyncio.wait(self._requests, timeout=0.05)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key, headers = self._options.key, request.headers
        self._connections.note_request(request.transport)
        try:
            if access.is_from_web_page(headers.get("Origin"), request.host):
                raise _Refusal(HTTPStatus.FORBIDDEN, "Web pages may not use this server. Send no Origin header.")
            if key and request.path != "/healthz" and not access.has_key(headers.get("Authorization", ""), key):
                raise _Refusal(HTTPStatus.UNAUTHORIZED, "Wrong or no API key. Send `Authorization: Api-Key KEY`.")
            return await handler(request)
        except Exception as error:
            status, message = self._explain(error)
            challenge = {"WWW-Authenticate": "Api-Key"} if status == HTTPStatus.UNAUTHORIZED else None
            return web.json_response({"error": message}, status=status, headers=challenge)

    async def _health(self, request: web.Request) -> web.Response:
        """OK only if a new client could be answered. It needs no key, so it quotes no error."""
        problem: str | None
        if self.batcher.busy_seconds() > _STUCK_SECONDS:
            problem = f"The model has been in one forward pass for over {_STUCK_SECONDS} s."
        elif self.batcher.last_pass_failed and not await self._model_works():
            problem = "The model fails, even on a blank observation."
        else:
            problem = self._why_unavailable()
        return web.Response(text=f"{problem or 'OK'}\n", status=HTTPStatus.SERVICE_UNAVAILABLE if problem else 200)

    async def _model_works(self) -> bool:
        """Tells a broken model from a request that it could not handle."""
        try:
            await self.batcher.infer(self._policy.blank_observation("wait"), np.random.default_rng(0))
        except RunError:
            return False
        return True

    async def _openvla(self, request: web.Request) -> web.Response:
        self._check_size(request.content_length or 0)
        try:
            async with self._slot(request) as slot:
                body = await self._upload(request, slot)
                reply = await self._answer(self._protocols.read_openvla, body, slot)
        except TimeoutError:
            raise self._slot_lost() from None
        return web.Response(body=reply, content_type="application/json")

    async def _upload(self, request: web.Request, slot: Slot) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for part in request.content.iter_any():
                    body += part
                    slot.received(len(part))
                    self._check_size(len(body))
        except TimeoutError:
            raise _Refusal(HTTPStatus.REQUEST_TIMEOUT, f"The body took over {_UPLOAD_SECONDS} s to arrive.") from None
        return bytes(body)

    async def _openpi(self, request: web.Request) -> web.WebSocketResponse:
        """On any path, as openpi's own server."""
        # At its limit aiohttp disconnects with no error message. The margin lets us send one for most requests.
        websocket = web.WebSocketResponse(max_msg_size=2 * self._options.max_request_bytes, compress=False)
        if not websocket.can_prepare(request):
            raise _Refusal(HTTPStatus.NOT_FOUND, "This server has POST /act, GET /healthz and openpi's websocket.")
        try:
            async with self._slot(request) as slot:
                with contextlib.suppress(ConnectionError):
                    await websocket.prepare(request)
                    await self._serve_websocket(websocket, slot)
        except TimeoutError:
            if not websocket.prepared:
                raise self._slot_lost() from None
            await self._close_websocket(websocket, request.transport)
        return websocket

    async def _serve_websocket(self, websocket: web.WebSocketResponse, slot: Slot) -> None:
        metadata = self._protocols.metadata() | {"max_batch": self._options.max_batch}
        await websocket.send_bytes(msgpack.packb(metadata))
        replying = None
        try:
            # Reading goes on during a reply, because a client hangs up if its pings go unanswered.
            async for message in websocket:
                if replying:
                    await replying
                if message.type in (WSMsgType.BINARY, WSMsgType.TEXT):
                    replying = asyncio.create_task(self._reply(websocket, message.data, slot))
                else:
                    self._explain(InputError(f"A websocket was closed: {message.data}"))
        finally:
            if replying:
                replying.cancel()

    async def _reply(self, websocket: web.WebSocketResponse, body: bytes | str, slot: Slot) -> None:
        """An error is a text frame. The connection stays open for the next request."""
        with contextlib.suppress(ConnectionError):
            try:
                reply = await self._answer(self._protocols.read_openpi, body, slot)
            except Exception as error:
                await websocket.send_str(self._explain(error)[1])
            else:
                await websocket.send_bytes(reply)

    async def _close_websocket(self, websocket: web.WebSocketResponse, transport: asyncio.Transport | None) -> None:
        code = WSCloseCode.GOING_AWAY if self._stopping else WSCloseCode.TRY_AGAIN_LATER
        message = _STOPPING if self._stopping else self._explain(self._slot_lost())[1]
        try:
            async with asyncio.timeout(_CLOSING_SECONDS):
                await websocket.close(code=code, message=message.encode())
        except TimeoutError:
            if transport:
                transport.abort()

    async def _answer(self, read: Callable[[Any], Request], body: bytes | str, slot: Slot) -> bytes:
        self._check_size(len(body))
        with slot.waiting():
            request = await asyncio.wrap_future(self._readers.submit(read, body))
            if request.seed is not None:
                slot.rng = np.random.default_rng(request.seed)
            reply = request.reply(*await self.batcher.infer(request.observation, slot.rng))
        self.answered += 1
        return reply

    def _slot(self, request: web.Request) -> contextlib.AbstractAsyncContextManager[Slot]:
        if problem := self._why_unavailable():
            raise _Refusal(HTTPStatus.SERVICE_UNAVAILABLE, problem)
        task = asyncio.current_task()  # it ends once the response is written
        assert task
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        return self._slots.hold(self._connections.of(request.transport))

    def _why_unavailable(self) -> str | None:
        if self._stopping:
            return _STOPPING
        if not self._slots.has_room():
            return f"The server is full, at --max-clients={self._slots.count}. Try again later."
        return None

    def _slot_lost(self) -> _Refusal:
        idle = (
            f"This client was idle, and a new one needed its slot (--max-clients={self._slots.count}). Connect again."
        )
        return _Refusal(HTTPStatus.SERVICE_UNAVAILABLE, _STOPPING if self._stopping else idle)

    def _check_size(self, size: int) -> None:
        if size > self._options.max_request_bytes:
            fix = "Send smaller images, or raise --max-request-mib."
            error = limits.past("The request", self._options.max_request_bytes, "bytes", fix)
            raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))

    def _explain(self, error: Exception) -> tuple[HTTPStatus, str]:
        """Also prints each new error, since stock clients seldom show what they were told."""
        if isinstance(error, _Refusal):
            status = error.status
        else:
            status = HTTPStatus.BAD_REQUEST if isinstance(error, InputError) else HTTPStatus.INTERNAL_SERVER_ERROR
        text = str(error) if isinstance(error, _Refusal | InputError | RunError) else repr(error)
        message = "".join(letter if letter.isprintable() else " " for letter in text[:_ERROR_LENGTH])
        self.refused += 1
        if message not in self._shown and len(self._shown) < _ERRORS_SHOWN:
            self._shown.add(message)
            console.warn(f"refused a request. {message}")
            if len(self._shown) == _ERRORS_SHOWN:
                console.warn("further errors go only to their clients.")
        return status, message
