"""The reader of HTTP answers and the signer, which replace library code on the path of a fetch."""

import functools
import socket
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

import boto3
import pytest
from botocore import UNSIGNED
from botocore.config import Config
from hypothesis import given, settings
from hypothesis import strategies as st

from modelshelf_sidecar.sources.http.answer import Answer, NoAnswer
from modelshelf_sidecar.sources.http.connections import Connections
from modelshelf_sidecar.sources.http.links import SocketLink
from modelshelf_sidecar.sources.s3.signing import Pattern
from modelshelf_sidecar.tls.trust import Trust

seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)
OK = b"HTTP/1.1 206 Partial Content\r\nETag:  x \r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def answered(raw, piece_size=4):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(raw)
        theirs.shutdown(socket.SHUT_WR)
        answer = Answer(SocketLink(ours))
        return answer, b"".join(map(bytes, answer.body(piece_size)))


@pytest.mark.parametrize(
    ("raw", "reusable"),
    [
        (OK + b"content-LENGTH: 11\r\n\r\nhello world", True),
        (OK + b"Content-Length: 11\r\n\r\nhello world and more", False),
        (OK + b"Content-Length: 11\r\nConnection: Close\r\n\r\nhello world", False),
        (
            OK + CHUNKED + b"1;a=b\r\nh\r\nA\r\nello world\r\n0\r\nX: y\r\n\r\n",
            True,
        ),
        (OK + b"\r\nhello world", False),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: 11\r\n\r\nhello world", True),
    ],
)
def test_each_way_to_frame_a_body(raw, reusable):
    answer, body = answered(raw)

    assert (answer.status, answer.headers["etag"], body) == (206, "x", b"hello world")
    assert (answer.is_read and answer.keeps_open) == reusable


@pytest.mark.parametrize(("size", "is_read"), [(99, True), (11, True), (5, False)])
def test_the_start_of_a_body_spans_chunks(size, is_read):
    """A refusal's code and region may come in a later one."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(CHUNKED + b"1\r\nh\r\n4\r\nello\r\n6\r\n world\r\n0\r\n\r\n")
        answer = Answer(SocketLink(ours))

        assert (answer.start_of_body(size), answer.is_read) == (b"hello world"[:size], is_read)


@pytest.mark.parametrize(
    "raw",
    [
        b"SSH-2.0\r\n\r\n",
        OK + b"Content-Length: 12\r\n\r\nhello world",
        OK + b"Content-Length: -1\r\n\r\n",
        CHUNKED + b"zz\r\n",
        OK + b"X: " + bytes(100_000),
    ],
    ids=range(5),
)
def test_what_is_no_whole_answer(raw):
    with pytest.raises(NoAnswer):
        answered(raw)


@seeded
@given(
    st.lists(
        st.sampled_from(
            [OK, b"\r\n", b"Content-Length: ", b"Transfer-Encoding: chunked", b"3", b"0"]
        )
        | st.binary(max_size=3)
    ).map(b"".join)
)
def test_any_bytes_are_read_or_refused(raw):
    with suppress(NoAnswer, ConnectionResetError):
        assert len(answered(raw)[1]) < len(raw)


@pytest.mark.parametrize("goodbye", [b"", b"HTTP/1.1 408 Request Timeout\r\n\r\n"])
def test_a_connection_is_used_again_and_replaced_once_the_server_has_closed_it(goodbye):
    served = []

    def serve():
        for requests in (2, 1):
            with listener.accept()[0] as link:
                for number in range(requests):
                    served.append((number, link.recv(1000).partition(b"\r\n")[0]))
                    link.sendall(OK + b"Content-Length: 2\r\n\r\nok")
                link.recv(1000)
                link.sendall(goodbye)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := threading.Thread(target=serve, daemon=True)).start()
        connections = Connections(f"http://127.0.0.1:{listener.getsockname()[1]}", Trust(), None)
        for target in "abc":
            with connections.get(f"/{target}", {}) as answer:
                assert list(map(bytes, answer.body(100))) == [b"ok"]
        connections.drop_idle()
        server.join()

    assert served == [(0, b"GET /a HTTP/1.1"), (1, b"GET /b HTTP/1.1"), (0, b"GET /c HTTP/1.1")]


@pytest.fixture(
    scope="module",
    params=[
        {"endpoint_url": "https://s3.eu-north-1.amazonaws.com", "style": "virtual"},
        {"endpoint_url": "https://host:443/base", "aws_session_token": "a/b+c="},
        {"endpoint_url": "http://[::1]:9000"},
        {"endpoint_url": "http://host:9000", "signature": UNSIGNED},
    ],
    ids=["aws", "token", "ipv6", "anonymous"],
)
def presign(request):
    """boto's own, at a time that stands still. It makes no request."""
    options = dict(request.param)
    config = Config(
        signature_version=options.pop("signature", "s3v4"),
        s3={"addressing_style": options.pop("style", "path")},
    )
    keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
    client = boto3.client("s3", "eu-north-1", config=config, **keys, **options)
    with pytest.MonkeyPatch.context() as patch:
        for signer in {"botocore.auth", "botocore.crt.auth"} & sys.modules.keys():
            patch.setattr(
                f"{signer}.get_current_datetime", lambda **_: datetime(2025, 6, 1, tzinfo=UTC)
            )
        yield functools.cache(  # Each Pattern begins by asking for the same keys.
            lambda key: client.generate_presigned_url("get_object", {"Bucket": "b-1", "Key": key})
        )


@seeded
@given(key=st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_key_is_signed_as_boto_signs_it(presign, key):
    pattern, url = Pattern(presign, "secret"), urlsplit(presign(key))

    assert pattern.fits
    assert pattern.target(key) == f"{url.path}?{url.query}".removesuffix("?")


def test_what_is_signed_in_another_way_is_left_to_boto(presign):
    url = urlsplit(presign("a b"))

    assert Pattern(presign, "another").target("a b") == f"{url.path}?{url.query}".removesuffix("?")


def test_many_connections_share_one_lookup_and_pass_over_a_dead_address(
    site, monkeypatch, background
):
    looked_up, real = [], socket.getaddrinfo

    def look_up(host, *rest, **more):
        if host != "models.example":
            return real(host, *rest, **more)
        looked_up.append(host)
        return real("127.0.0.2", *rest, **more) + real("127.0.0.1", *rest, **more)

    def status():
        with connections.get("/", {}) as answer:
            return answer.status

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    connections = Connections(f"http://models.example:{site.server_port}", Trust(), None)

    assert {asked.result() for asked in [background(status) for _ in range(32)]} == {200}
    assert len(looked_up) == 1
