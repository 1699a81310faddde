"""Clients that are silent, slow or gone, beside good ones."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from robot_requests import oft, openpi, scene, until

from helpers import SHIPPED
from vla_rl.serving import connections, slots

HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
UPLOAD = b"POST /act HTTP/1.1\r\nHost: a\r\nContent-Length: 4000000\r\n\r\n{"
STALLS = {"websocket": HANDSHAKE, "half a frame": HANDSHAKE + b"\x82\xfe\x10\x00abcd", "upload": UPLOAD}


@pytest.fixture
def stall():
    """Opens a connection that sends these bytes, and then neither writes nor reads."""
    with contextlib.ExitStack() as stack:

        def connect(address, sent):
            raw = stack.enter_context(socket.create_connection(("127.0.0.1", int(address.split(":")[1])), 60))
            raw.sendall(sent)
            return raw

        yield connect


def read_to_end(raw):
    with raw.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize("kind", STALLS)
def test_stalled_clients_are_evicted_before_a_robot_that_pauses(serve, tabletop, stall, monkeypatch, kind):
    monkeypatch.setattr(slots, "PAUSE_SECONDS", 0)  # so every pause is a long one
    served = serve(tabletop, max_clients=3)
    robot = served.openpi()
    first = robot.infer(openpi(*scene(0)))["actions"]
    stalled = [stall(served.address, STALLS[kind]) for _ in range(8)]
    until(lambda: served.server.refused == 6)
    assert b"a new one needed its slot" in stalled[0].recv(1000) + (
        b"" if kind == "upload" else read_to_end(stalled[0])
    )
    assert served.http("GET", "/healthz") == (200, b"OK\n")
    assert served.act(oft(*scene(0)))[0] == 200
    for client in (served.openpi(), robot):
        np.testing.assert_array_equal(client.infer(openpi(*scene(0)))["actions"], first)


def test_an_active_robot_keeps_its_slot_and_one_that_has_paused_is_told_why_it_lost_it(serve, tabletop, monkeypatch):
    from websockets.exceptions import ConnectionClosedError

    monkeypatch.setattr(slots, "PAUSE_SECONDS", 900)
    served = serve(tabletop, max_clients=1)
    robot = served.openpi()
    robot.infer(openpi(*scene(0)))
    status, said = served.http("GET", "/healthz")
    assert (status, served.act(oft(*scene(0)))[0]) == (503, 503) and b"--max-clients=1" in said

    monkeypatch.setattr(slots, "PAUSE_SECONDS", 0)
    robot.infer(openpi(*scene(0)))
    assert served.http("GET", "/healthz")[0] == served.act(oft(*scene(0)))[0] == 200
    with pytest.raises(ConnectionClosedError, match=r"1013.*needed its slot"):
        robot._ws.recv(60)


def test_an_upload_that_is_under_way_keeps_its_slot(serve, tabletop, stall, monkeypatch):
    monkeypatch.setattr(slots, "PAUSE_SECONDS", 900)
    served = serve(tabletop, max_clients=1)
    stall(served.address, UPLOAD + b" " * 3_900_000)
    until(lambda: served.http("GET", "/healthz")[0] == 503)
    assert served.act(oft(*scene(0)))[0] == 503


def test_headers_have_a_deadline_and_a_pause_has_none(serve, tabletop, stall, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 1)
    served = serve(tabletop)
    robot = served.openpi()
    for raw in [stall(served.address, sent) for sent in (b"", b"POST /act HTTP/1.1\r\nHo")]:
        with contextlib.suppress(ConnectionResetError):
            assert read_to_end(raw) == b""
    assert robot.infer(openpi(*scene(0)))["actions"].shape == (4, 4)


def test_health_tells_a_broken_or_stuck_model_from_a_bad_request(serve, tabletop, held, monkeypatch):
    served = serve(tabletop)
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr("vla_rl.serving.server._STUCK_SECONDS", 0)
        failing = pool.submit(served.act, oft(scene(0)[0], "fail", scene(0)[2]))
        until(lambda: held.sizes)
        assert served.http("GET", "/healthz")[0] == 503
        held.release.set()
    assert (failing.result()[0], served.http("GET", "/healthz")[0]) == (500, 200)
    with monkeypatch.context() as patch:
        patch.setattr(tabletop, "act", lambda *_: 1 / 0)
        assert (served.act(oft(*scene(0)))[0], served.http("GET", "/healthz")[0]) == (500, 503)
    assert served.http("GET", "/healthz")[0] == 200


def test_stalled_clients_do_not_hold_up_the_stop(serve, tabletop, stall, monkeypatch):
    monkeypatch.setattr("vla_rl.serving.server._DRAIN_SECONDS", 900)
    monkeypatch.setattr("vla_rl.serving.server._UPLOAD_SECONDS", 900)
    served = serve(tabletop)
    stall(served.address, b"GET /hea")
    stalled = [stall(served.address, sent) for sent in STALLS.values()]
    until(lambda: len(served.server._slots.held) == 3)
    served.close()
    assert all(b"The server is stopping." in read_to_end(raw) for raw in stalled)


FEW_FILES = """
import resource, sys, threading
from vla_rl.cli import main
from vla_rl.serving import shutdown
from vla_rl.serving.batcher import Batcher

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
shutdown._STOP_SECONDS = 1
answers = Batcher._answers
Batcher._answers = lambda self, batch: (
    print("stuck") or threading.Event().wait() if batch[0][0].instruction == "hang" else answers(self, batch)
)
sys.exit(main(sys.argv[1:]))
"""


def test_more_silent_sockets_than_files_and_a_stop_while_the_model_hangs(stall):
    from openpi_client import msgpack_numpy
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    command = [sys.executable, "-c", FEW_FILES, "serve", SHIPPED, "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        (watchdog := threading.Timer(300, server.kill)).start()
        try:
            address = next(line for line in server.stdout if line.startswith("Serving")).split()[1][len("ws://") :]
            robot = WebsocketClientPolicy(f"ws://{address}")
            robot.infer(openpi(*scene(0)))
            for index in range(450):
                stall(address, (b"POST /act HTTP/1.1\r\n", HANDSHAKE, UPLOAD)[index % 3])
            for client in (WebsocketClientPolicy(f"ws://{address}"), robot):
                assert client.infer(openpi(*scene(0)))["actions"].shape == (4, 4)
            robot._ws.send(msgpack_numpy.packb(openpi(scene(0)[0], "hang", scene(0)[2])))
            assert server.stdout.readline() == "stuck\n"
        finally:
            server.terminate()
            said = server.communicate()[1]
            watchdog.cancel()
    assert server.returncode == 0 and "still in a pass" in said and "Raise `ulimit -n`" in said
    assert "Traceback" not in said and len(said.splitlines()) < 10
