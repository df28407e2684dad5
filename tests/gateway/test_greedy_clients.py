"""One client cannot stop another, or take more memory than the limits say."""

import gzip
import json
import select
import socket
import threading
import time
import zlib
from contextlib import ExitStack, suppress

import psutil
import pytest

from modelshelf.gateway import _connections
from support.gateway import LOADER, in_this_process
from support.helpers import MiB, until, write
from support.sidecar import ask

ECHO = "/v1/models/echo:predict"


@pytest.fixture
def models(tmp_path):
    files = {"one/w": "1", "echo/w": "echo", **{f"slow{n}/w": "wait" for n in range(4)}}
    return write(tmp_path / "models", files)


@pytest.fixture
def served(gateway, models):
    served = gateway("--models", models, *LOADER, "--workers", "1")
    assert served.predict("one", [0]).status == served.predict("echo", [0]).status == 200
    return served


@pytest.fixture
def links():
    with ExitStack() as stack:
        yield stack.enter_context


def peak(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) << 10


def growth(*pids):
    """Gives a function that says by how much the peak of any has risen since."""
    before = {pid: peak(pid) for pid in pids}
    return lambda: max(peak(pid) - before[pid] for pid in pids)


def is_closed(link):
    link.settimeout(20)
    with suppress(ConnectionError):
        while link.recv(1 << 16):
            pass
    return True


def test_a_length_that_is_only_announced_costs_nothing(served, links):
    for _ in range(16):
        links(served.send(ECHO, b'{"instances": ', length=64 * MiB))

    assert served.predict("echo", ["x" * MiB]).status == 200


@pytest.mark.parametrize("row", ["[0.5]", '{"x":[0.5]}'])
def test_a_body_that_would_be_vast_once_parsed_is_refused(served, row):
    grown = growth(served.process.pid, served.workers[0].pid)
    body = '{"instances":[' + ",".join([row] * (63 * MiB // (len(row) + 1))) + "]}"

    reply = served.post(ECHO, body)

    assert (reply.status, "binary tensors" in reply.json["error"]) == (413, True)
    assert grown() < 200 * MiB


def test_short_texts_are_not_padded_to_the_longest(served):
    grown, texts = growth(served.workers[0].pid), ["a"] * 5000 + ["b" * 50_000]

    assert served.predict("echo", texts).json == {"predictions": texts}
    assert served.post("/predictions/echo", json.dumps(texts)).json == texts
    reply = served.infer("echo", ("x", "BYTES", [len(texts)], texts))
    assert reply.json["outputs"][0]["data"] == texts
    assert grown() < 50 * MiB


@pytest.mark.heavy
def test_uploads_under_way_stay_within_the_limit(served, links):
    grown, chunk = growth(served.process.pid), b"%x\r\n%b\r\n" % (60 * MiB, bytes(60 * MiB))

    for _ in range(14):
        link = links(served.send(ECHO, b"", length=None))
        with suppress(ConnectionError):
            link.sendall(chunk)

    assert served.predict("one", [0]).json == {"predictions": [1]}
    assert grown() < 600 * MiB


@pytest.mark.heavy
def test_answers_that_nobody_reads_stay_within_the_limit(served, links):
    grown, body = growth(served.process.pid), json.dumps({"instances": ["x" * 30 * MiB]}).encode()

    codes = [links(served.send(ECHO, body)).recv(12)[-3:] for _ in range(20)]

    assert set(codes) == {b"200", b"503"}
    assert served.predict("one", [0]).json == {"predictions": [1]}
    assert grown() < 640 * MiB


@pytest.mark.heavy
def test_the_bodies_of_callers_who_hang_up_count_until_their_calls_end(served, tmp_path):
    body = json.dumps({"inputs": str(tmp_path)}).encode().ljust(60 * MiB)

    def is_refused():
        (tmp_path / "begun").unlink(missing_ok=True)
        with served.send("/v1/models/slow0:predict", body) as link:
            until(lambda: (tmp_path / "begun").exists() or select.select([link], [], [], 0)[0])
            return not (tmp_path / "begun").exists()

    assert any(is_refused() for _ in range(8))
    assert served.predict("one", [0]).status == 200
    (tmp_path / "go").touch()
    until(lambda: served.post("/v1/models/slow0:predict", body).status == 200)


def test_a_body_is_inflated_only_as_far_as_the_limit(served):
    grown, bomb = growth(served.process.pid), gzip.compress(bytes(16 * MiB)) * 64

    assert served.post(ECHO, bomb, {"Content-Encoding": "gzip"}).status == 413
    assert grown() < 100 * MiB


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("GZIP", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ],
)
def test_a_compressed_body_is_read_whole_or_refused(served, encoding, compress):
    instances, headers = ["abc" * MiB], {"Content-Encoding": encoding}
    body = compress(json.dumps({"instances": instances}).encode())

    assert served.post(ECHO, body, headers).json == {"predictions": instances}
    assert served.post(ECHO, body[:-20], headers).status == 400


def test_slow_models_leave_places_for_a_fast_one(served, links, tmp_path):
    body = json.dumps({"instances": str(tmp_path)}).replace("instances", "inputs").encode()
    waiting = [links(served.send(f"/v1/models/slow{n % 4}:predict", body)) for n in range(2100)]

    assert waiting[-1].recv(12).endswith(b"503")
    assert served.predict("one", [0]).json == {"predictions": [1]}


def test_connections_that_keep_the_gateway_waiting_are_closed(serve, attach, models, links):
    predictor = attach(serve("--models", models), lambda path: lambda input: "x" * 32 * MiB)
    head = b"POST /predictions/one HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n"
    starts = [
        b"",
        b"POST /pre",
        head + b"1",
        b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ]

    with in_this_process(predictor, silence=0.3, keep_alive=0.5) as port:
        clients = [links(socket.create_connection(("127.0.0.1", port))) for _ in range(5)]
        for client, start in zip(clients, [*starts, head + b"11"], strict=True):
            client.sendall(start)

        until(lambda: not [c for c in psutil.Process().net_connections() if is_ours(c, port)])
        assert all(map(is_closed, clients))


def is_ours(connection, port):
    return connection.laddr and connection.laddr.port == port and connection.raddr


def test_a_slow_call_outlasts_the_limit_of_silence(serve, attach, models):
    predictor = attach(serve("--models", models), lambda path: threading.Event().wait)

    with in_this_process(predictor, silence=0.2, keep_alive=0.2) as port:
        assert ask(port, "POST", "/v1/models/one:predict", {"inputs": 0.8}).status == 200


def test_at_the_limit_of_connections_a_silent_one_makes_way(
    serve, attach, models, links, monkeypatch
):
    monkeypatch.setattr(_connections, "MAX_CONNECTIONS", 5)

    with in_this_process(attach(serve("--models", models))) as port:
        silent = [links(socket.create_connection(("127.0.0.1", port))) for _ in range(5)]

        assert ask(port, "GET", "/v2/health/live").status == 200
        assert is_closed(silent[0])


def test_at_that_limit_an_idle_connection_goes_before_an_upload(
    serve, attach, models, links, monkeypatch
):
    monkeypatch.setattr(_connections, "MAX_CONNECTIONS", 2)

    with in_this_process(attach(serve("--models", models))) as port:
        idle = links(socket.create_connection(("127.0.0.1", port)))
        idle.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert idle.recv(12).endswith(b"200")
        time.sleep(0.05)
        upload = links(socket.create_connection(("127.0.0.1", port)))
        upload.sendall(b"POST /predictions/one HTTP/1.1\r\nHost: localhost\r\n")

        assert ask(port, "GET", "/v2/health/live").status == 200
        upload.sendall(b"Content-Length: 1\r\n\r\n1")
        assert upload.recv(12).endswith(b"200")
