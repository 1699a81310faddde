"""Many clients, bad requests, and the guards."""

import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from robot_requests import oft, openpi, scene, until

from helpers import SHIPPED
from vla_rl import load_policy
from vla_rl.serving import wire

LIMIT = 2**18
equal = np.testing.assert_array_equal


def malformed(form, array, write):
    """Bad requests of one protocol, each with words that its error must hold."""
    frame, prompt, state = scene(0)
    image, numbers = array(frame), array(state)
    _, dtype, shape = [key for key in image if key != b"__ndarray__"]
    bad_images = [
        (array(frame / 255), "must be uint8"),
        (array(frame[..., 0]), "must be uint8"),
        (array(frame.transpose(2, 0, 1)), "[height, width, 3]"),
        (array(frame[:0]), "must be uint8"),
        (array(np.zeros((1, 5000, 3), np.uint8)), "4,096 pixels"),
        (array(np.zeros((300, 300, 3), np.uint8)), "--max-request-mib"),
        *((image | {dtype: name}, "only plain numbers") for name in ("|O", "|V8", "<c8", "<U3", [["a", "|O"]])),
        (image | {shape: [4000, 4000, 3]}, "data are not the bytes"),
        (image | {shape: [-1, 32, 3]}, "its shape"),
        (image | {shape: [0, 2**62, 2**62]}, "data are not the bytes"),
        (frame.tolist(), "NumPy array"),
        ("frame.png", "NumPy array"),
    ]
    good = form(image, prompt, numbers)
    cases = [
        *((form(bad, prompt, numbers), cause) for bad, cause in bad_images),
        *((form(image, prompt, array(bad)), "4 finite numbers") for bad in (state[:3], state * np.nan)),
        (form(image, prompt, ["a"] * 4), "only numbers"),
        (form(image, 7, numbers), "must be a string"),
        (form(image, None, numbers), "--instruction"),
        (form(image, "é" * 501, numbers), "1,000 bytes"),
        (good | {"unnorm_key": "other"}, "model.unnorm_key"),
        ({key: value for key, value in good.items() if key != "state"}, "needs 'state'"),
        ({}, "The request needs"),
        ([good], "map of fields"),
    ]
    raw = (b"", write(good)[:-9], write(good) + b"x", b"\xc1\xff\x00", b"\x80\x04K\x01.")
    return [(write(request), cause) for request, cause in cases] + [(body, "not readable") for body in raw]


@pytest.mark.parametrize("max_batch", [16, pytest.param(1, marks=pytest.mark.long)])
def test_32_clients_are_answered_correctly_among_1000_malformed_requests(serve, max_batch, capsys):
    # An L1 head's output is continuous, so rounding in a batch cannot tip it into another bin.
    policy = load_policy(SHIPPED, "tabletop", head="l1", adapt=True)
    served = serve(policy, max_batch=max_batch, max_request_bytes=LIMIT)
    deep_key = msgpack.packb(openpi(wire.packed_array(scene(0)[0]), "", [0] * 4) | {"unnorm_key": "deep"})
    by_websocket = [
        *malformed(openpi, wire.packed_array, msgpack.packb),
        ("{}", "text frame"),
        (b"\x91" * 5000, "not readable"),
        (deep_key.replace(b"\xa4deep", b"\x91" * 1020 + b"\x90"), "model.unnorm_key"),
        (msgpack.packb([[[]] * 4000] * 30), "100,000 values"),
        ((b"\xdc\x10\x00" + bytes(4095)) * 30, "100,000 values"),  # in nested lists that never end
    ]
    by_post = [
        *malformed(oft, wire.json_array, lambda request: json.dumps(request).encode()),
        (b"[" * 90_000, "not readable"),
        (b"[" + b"0," * 110_000 + b"0]", "100,000 values"),
        (b'{"encoded": 1}', "JSON string"),
        (b'{"encoded": "{"}', "not readable"),
        (json.dumps(oft(wire.json_array(scene(0)[0]), "\ud800", [0] * 4)).encode(), "Unicode"),
        (json.dumps(oft(wire.json_array(scene(0)[0]), "", [10**400] * 4)).encode(), "not a readable array"),
    ]
    wanted = np.array([policy.predict(*scene(seed)) for seed in range(128)])
    gaps = np.abs(wanted[:, None] - wanted).max((2, 3))
    assert gaps[~np.eye(128, dtype=bool)].min() > 1e-4  # so another client's answer would be noticed
    together = threading.Barrier(32)

    def client(index):
        connection = served.openpi() if index % 2 else None
        bad = itertools.islice(itertools.cycle(by_websocket if connection else by_post), index, None)
        for seed in range(4 * index, 4 * index + 4):
            for body, cause in itertools.islice(bad, 8):
                if connection:
                    connection._ws.send(body)
                    error = connection._ws.recv(60)
                else:
                    status, error = served.act(body)
                    assert status in (400, 413)
                assert cause in error
            together.wait(60)
            good = connection.infer(openpi(*scene(seed)))["actions"] if connection else served.act(oft(*scene(seed)))[1]
            np.testing.assert_allclose(good, wanted[seed], rtol=0, atol=2e-5 if max_batch > 1 else 0)

    with ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(client, index) for index in range(32)]
    for error in filter(None, (done.exception() for done in clients)):
        assert isinstance(error, threading.BrokenBarrierError), error
    assert (served.server.answered, served.server.refused) == (128, 1024)
    assert served.http("GET", "/healthz") == (200, b"OK\n")
    assert "Traceback" not in capsys.readouterr().err


def test_waiting_requests_share_a_pass_and_a_failing_one_affects_no_other(serve, tabletop, held):
    served, scenes = serve(tabletop, max_batch=4), [scene(seed) for seed in range(6)]
    scenes[2] = (scenes[2][0], "fail", scenes[2][2])
    with ThreadPoolExecutor(6) as pool:
        replies = []
        for waiting, one in enumerate(scenes):
            replies.append(pool.submit(served.act, oft(*one)))
            until(lambda waiting=waiting: held.sizes and len(served.server.batcher._waiting) == waiting)
        assert served.http("GET", "/healthz")[0] == 200  # while the model is busy
        held.release.set()
    assert held.sizes == [1, 4, 2, 1, 1, 2, 1]
    assert replies[2].result() == (500, "The policy failed on this request. MemoryError: no room")
    for index in (0, 1, 3, 4, 5):
        equal(replies[index].result()[1], tabletop.predict(*scenes[index]))


def test_a_full_server_says_so_and_a_client_that_leaves_frees_its_slot(serve, tabletop, held):
    from openpi_client import msgpack_numpy
    from websockets.exceptions import InvalidStatus

    served = serve(tabletop, max_clients=2)
    first, second = served.openpi()._ws, served.openpi()._ws
    for count, connection in enumerate((first, second)):
        connection.send(msgpack_numpy.packb(openpi(*scene(0))))
        until(lambda count=count: held.sizes and len(served.server.batcher._waiting) == count)
    assert first.ping().wait(60)  # or the client would hang up during a long pass
    status, error = served.act(oft(*scene(0)))
    assert status == 503 and "--max-clients=2" in error
    with pytest.raises(InvalidStatus, match="503"):
        served.openpi()

    second.close()
    until(lambda: len(served.server._slots.held) == 1 and not served.server.batcher._waiting)
    held.release.set()
    assert msgpack_numpy.unpackb(first.recv(60))["actions"].shape == (4, 4)
    assert served.act(oft(*scene(1)))[0] == 200 and held.sizes == [1, 1]


def test_stopping_answers_what_has_arrived(serve, tabletop, held):
    from websockets.exceptions import ConnectionClosedOK

    served = serve(tabletop)
    busy, idle = served.openpi(), served.openpi()
    with ThreadPoolExecutor(2) as pool:
        inferred = pool.submit(busy.infer, openpi(*scene(0)))
        until(lambda: held.sizes)
        posted = pool.submit(served.act, oft(*scene(0)))
        until(lambda: served.server.batcher._waiting)
        served.stop()
        with pytest.raises(ConnectionClosedOK, match="The server is stopping"):
            idle._ws.recv(60)
        held.release.set()
    equal(inferred.result()["actions"], posted.result()[1])


def test_bodies_that_are_too_long_too_slow_or_cut_short(serve, tabletop, monkeypatch):
    from websockets.exceptions import ConnectionClosed

    served = serve(tabletop, max_request_bytes=LIMIT)
    assert served.http("POST", "/act", iter([b" " * LIMIT, b" "]))[0] == 413  # in chunks, with no stated length
    assert served.http("POST", "/act", headers={"Content-Length": str(2**40)})[0] == 413
    with pytest.raises(ConnectionClosed):
        served.openpi().infer({"images": np.zeros(3 * LIMIT, np.uint8)})
    with monkeypatch.context() as patch:
        patch.setattr("vla_rl.serving.server._UPLOAD_SECONDS", 0.05)
        assert served.http("POST", "/act", b"{", {"Content-Length": "9"})[0] == 408
    for method, path in (("GET", "/act"), ("POST", "/"), ("POST", "/healthz")):
        status, body = served.http(method, path)
        assert status == 404 and b"POST /act" in body
    until(lambda: len(served.server._slots.held) == 0)
    assert served.act(oft(*scene(0)))[0] == 200


def test_the_key_is_required_and_never_printed(serve, tabletop, capfd, caplog):
    from websockets.exceptions import InvalidStatus

    served = serve(tabletop, key="open-sesame")
    for key in (None, "open-sesam", "open-sesame2"):
        with pytest.raises(InvalidStatus, match="401"):
            served.openpi(api_key=key)
    assert served.openpi(api_key="open-sesame").infer(openpi(*scene(0)))["actions"].shape == (4, 4)
    for header, status in {"": 401, "open-sesame": 401, "Api-Key é": 401, "Bearer open-sesame": 200}.items():
        assert served.act(oft(*scene(0)), {"Authorization": header})[0] == status
    assert served.http("GET", "/healthz")[0] == 200

    with socket.create_connection(("127.0.0.1", int(served.address.split(":")[1]))) as raw:
        raw.sendall(b"POST /act HTTP/1.1\r\nAuthorization: Api-Key open-sesame\x00\r\n\r\n")
        assert b" 400 " in raw.recv(100)
    assert "sesam" not in "".join(capfd.readouterr()) + caplog.text


def test_web_pages_are_refused_and_tunnels_are_not(serve, tabletop):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    served, request = serve(tabletop), oft(*scene(0))
    for origin in ("https://page.example", "null", "http://127.0.0.1:1", "http://[", ""):
        assert served.act(request, {"Origin": origin})[0] == 403
    assert served.act(request, {"Origin": "http://page.example:80", "Host": "page.example:80"})[0] == 403
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://{served.address}", origin="https://page.example")
    assert served.act(request, {"Origin": f"http://{served.address}"})[0] == 200
    assert served.act(request, {"Host": "tunnel.example"})[0] == 200
