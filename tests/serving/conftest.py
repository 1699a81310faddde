import asyncio
import contextlib
import http.client
import importlib.util
import json
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from helpers import SHIPPED, need
from vla_rl import load_policy
from vla_rl.serving import access


@pytest.fixture(autouse=True)
def real_clients(monkeypatch):
    for module in ("aiohttp", "json_numpy", "openpi_client", "websockets"):
        need(importlib.util.find_spec(module), f"{module} is not installed; tests/run.sh installs it")
    monkeypatch.delenv(access.KEY_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def tabletop():
    return load_policy(SHIPPED)


class Served:
    """A server on a thread of this process, and the ways to call it."""

    def __init__(self, policy, **options):
        from vla_rl.serving.server import Options, Server

        self.server = Server(
            policy, Options(**{"max_batch": 16, "max_clients": 128, "max_request_bytes": 2**23} | options)
        )
        self._reserved = access.reserve("127.0.0.1", 0)
        self.address = access.address_of(self._reserved)
        self._clients, started = [], Future()

        async def serve():
            async with self.server.serving(self._reserved):
                stop, loop = asyncio.Event(), asyncio.get_running_loop()
                started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
                await stop.wait()

        self.thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self.thread.start()
        self.stop = started.result(60)

    def openpi(self, **options):
        from openpi_client.websocket_client_policy import WebsocketClientPolicy

        self._clients.append(client := WebsocketClientPolicy(f"ws://{self.address}", **options))
        return client

    def http(self, method, path, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def act(self, fields, headers=None):
        """The status and the decoded reply. Bytes are sent as they are."""
        import json_numpy

        body = fields if isinstance(fields, bytes) else json_numpy.dumps(fields)
        status, reply = self.http("POST", "/act", body, headers)
        return status, json_numpy.loads(reply) if status == 200 else json.loads(reply)["error"]

    def close(self):
        with contextlib.suppress(RuntimeError):  # it has stopped already
            self.stop()
        self.thread.join(60)
        assert not self.thread.is_alive()
        for client in self._clients:
            client._ws.close()


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda policy, **options: stack.enter_context(contextlib.closing(Served(policy, **options)))


@pytest.fixture
def held(tabletop, monkeypatch):
    """The model waits for `release`, and fails on a batch with the instruction "fail"."""
    act, state = tabletop.act, SimpleNamespace(release=threading.Event(), sizes=[])

    def slow(batch, *arguments):
        state.sizes.append(len(batch))
        assert state.release.wait(60)
        if any(observation.instruction == "fail" for observation in batch):
            raise MemoryError("no room")
        return act(batch, *arguments)

    monkeypatch.setattr(tabletop, "act", slow)
    return state
