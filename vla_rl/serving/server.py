"""One port for openpi's websocket and OpenVLA's POST /act. The event loop only moves bytes; threads do the rest."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import msgpack
from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.typedefs import Handler

from vla_rl import limits
from vla_rl.errors import InputError, RunError
from vla_rl.serving import access
from vla_rl.serving.batcher import Batcher
from vla_rl.serving.protocols import Protocols, Request
from vla_rl.tracking import console

if TYPE_CHECKING:
    from vla_rl.policy import Policy

_UPLOAD_SECONDS = 60
_FAREWELL_SECONDS = 10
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
        self._options = options
        self._protocols = Protocols(policy, options.instruction)
        self.batcher = Batcher(lambda batch: [decision.actions for decision in policy.act(batch)], options.max_batch)
        self._readers = ThreadPoolExecutor(_READING_THREADS, "reader")
        self._websockets: dict[web.WebSocketResponse, asyncio.Task[None] | None] = {}  # each with its latest reply
        self._shown: set[str] = set()
        self.clients = self.answered = self.refused = 0

    @contextlib.asynccontextmanager
    async def serving(self, reserved: socket.socket) -> AsyncIterator[None]:
        """On leaving, the requests that have arrived are still answered."""
        app = web.Application(middlewares=[self._guard], client_max_size=self._options.max_request_bytes)
        app.add_routes(
            [web.get("/healthz", _health), web.post("/act", self._openvla), web.route("*", "/{path:.*}", self._openpi)]
        )
        silent = logging.Logger("aiohttp", logging.CRITICAL)  # it quotes broken headers, and one may hold the key
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=silent,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        await runner.setup()
        batching = asyncio.create_task(self.batcher.run())
        try:
            access.listen(reserved)
            site = web.SockSite(runner, reserved)
            await site.start()
            yield
            await site.stop()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.gather(*map(self._dismiss, self._websockets)), _FAREWELL_SECONDS)
        finally:
            await runner.cleanup()
            batching.cancel()
            await asyncio.wait([batching])
            self._readers.shutdown(cancel_futures=True)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key, headers = self._options.key, request.headers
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

    async def _openvla(self, request: web.Request) -> web.Response:
        with self._seat():
            self._check_size(request.content_length or 0)
            try:
                body = await asyncio.wait_for(request.read(), _UPLOAD_SECONDS)
            except web.HTTPRequestEntityTooLarge:
                raise self._too_large() from None
            except TimeoutError:
                raise _Refusal(HTTPStatus.REQUEST_TIMEOUT, f"The body took over {_UPLOAD_SECONDS} s to come.") from None
            reply = await self._answer(self._protocols.read_openvla, body)
            return web.Response(body=reply, content_type="application/json")

    async def _openpi(self, request: web.Request) -> web.WebSocketResponse:
        """On any path, as openpi's own server."""
        # At its own limit aiohttp hangs up without a reason. The margin lets a near miss be told why.
        websocket = web.WebSocketResponse(max_msg_size=2 * self._options.max_request_bytes, compress=False)
        if not websocket.can_prepare(request):
            raise _Refusal(HTTPStatus.NOT_FOUND, "This server has POST /act, GET /healthz and openpi's websocket.")
        with self._seat(), contextlib.suppress(ConnectionError):
            await websocket.prepare(request)
            replying = self._websockets[websocket] = None
            try:
                metadata = self._protocols.metadata() | {"max_batch": self._options.max_batch}
                await websocket.send_bytes(msgpack.packb(metadata))
                # Reading goes on during a reply, because a client hangs up if its pings go unanswered.
                async for message in websocket:
                    if replying:
                        await replying
                    if message.type in (WSMsgType.BINARY, WSMsgType.TEXT):
                        replying = asyncio.create_task(self._reply(websocket, message.data))
                        self._websockets[websocket] = replying
                    else:
                        self._explain(InputError(f"A websocket was closed: {message.data}"))
            finally:
                if replying := self._websockets.pop(websocket):
                    replying.cancel()
        return websocket

    async def _reply(self, websocket: web.WebSocketResponse, body: bytes | str) -> None:
        """An error is a text frame. The connection stays open for the next request."""
        with contextlib.suppress(ConnectionError):
            try:
                reply = await self._answer(self._protocols.read_openpi, body)
            except Exception as error:
                await websocket.send_str(self._explain(error)[1])
            else:
                await websocket.send_bytes(reply)

    async def _dismiss(self, websocket: web.WebSocketResponse) -> None:
        if replying := self._websockets.get(websocket):
            await asyncio.wait([replying])
        await websocket.close(code=WSCloseCode.GOING_AWAY, message=b"The server is stopping.")

    async def _answer(self, read: Callable[[Any], Request], body: bytes | str) -> bytes:
        self._check_size(len(body))
        request = await asyncio.wrap_future(self._readers.submit(read, body))
        reply = request.reply(*await self.batcher.infer(request.observation))
        self.answered += 1
        return reply

    @contextlib.contextmanager
    def _seat(self) -> Iterator[None]:
        """A client has one request under way at a time, so this bounds the queue and its memory."""
        if self.clients >= self._options.max_clients:
            message = f"The server is full, at --max-clients={self._options.max_clients}. Try again later."
            raise _Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)
        self.clients += 1
        try:
            yield
        finally:
            self.clients -= 1

    def _check_size(self, size: int) -> None:
        if size > self._options.max_request_bytes:
            raise self._too_large()

    def _too_large(self) -> _Refusal:
        cure = "Send smaller images, or raise --max-request-mib."
        error = limits.past("The request", self._options.max_request_bytes, "bytes", cure)
        return _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))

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


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="OK\n")
