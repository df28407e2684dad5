"""Past a stated limit comes a refusal that names it, and the sidecar serves on."""

import asyncio
import http.client
import json
import os
import socket

import pytest

from modelshelf import InvalidModel, ModelNotReady
from modelshelf_sidecar import formats
from modelshelf_sidecar.base import events
from modelshelf_sidecar.catalog import listing
from modelshelf_sidecar.service import models
from modelshelf_sidecar.sources.base import File
from modelshelf_sidecar.sources.local import LocalSource
from support.helpers import until, write


@pytest.mark.long
@pytest.mark.heavy
def test_waiting_requests(serve, bucket, relay, tmp_path):
    local = write(tmp_path / "local", {"w": "w"})
    sidecar = serve("--models", bucket.uri, "--model", f"here={local}")
    sidecar.path("here")
    relay.gate(lambda request: True)
    connection = http.client.HTTPConnection("127.0.0.1", sidecar.port)

    def load(name):
        connection.request("POST", f"/v1/models/{name}/load", '{"timeout": 0}')
        return json.load(connection.getresponse())

    for number in range(models.MAX_WAITING):
        assert "the fetch goes on" in load(number)["error"]["message"]

    refused = sidecar.load("one-more")
    assert (refused.refusal, refused.headers["Retry-After"]) == ((503, "not_ready"), "1")
    assert "10,000 requests are waiting" in refused.message
    assert load("here")["hit"]


def test_event_streams():
    async def open_one_too_many():
        streams = [source.listen() for _ in range(events.MAX_LISTENERS + 1)]
        for stream in streams:
            await anext(stream)

    source = events.Events()
    with pytest.raises(ModelNotReady, match="4,096 streams"):
        asyncio.run(open_one_too_many())


def test_the_size_of_a_request_and_of_a_name(serve, tmp_path):
    sidecar = serve("--models", write(tmp_path / "models", {f"{'n' * 255}/w": "w"}))
    assert sidecar.load("n" * 256).refusal == (400, "bad_request")

    for head, status in [
        (f"POST /v1/models/{'n' * 9000}/load HTTP/1.1\r\nHost: localhost\r\n\r\n", b"400"),
        (f"GET /v1/stats HTTP/1.1\r\nHost: localhost\r\nX: {'x' * 9000}\r\n\r\n", b"400"),
        (
            "POST /v1/verify HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n",
            b"413",
        ),
    ]:
        with socket.create_connection(("127.0.0.1", sidecar.port), timeout=10) as link:
            link.sendall(head.encode())
            assert link.recv(100).split()[1] == status

    until(lambda: sidecar.load("n" * 255).status == 200)


@pytest.mark.parametrize("where", ["entries", "walk"])
def test_files_in_a_model(tmp_path, where):
    def without_end(*_):
        return (File(f"f{number}", 1, "") for number in range(10**12))

    endless = type("Endless", (LocalSource,), {where: without_end})

    with pytest.raises(InvalidModel, match="over 100,000 files"):
        listing.list_folder(endless(tmp_path)).below("")


def test_a_header_that_claims_to_be_huge(tmp_path):
    write(tmp_path, {"m.safetensors": (formats.MAX_HEADER_BYTES + 1).to_bytes(8, "little")})
    write(tmp_path, {"m.safetensors.index.json": "{"})
    for name in ("m.safetensors", "m.safetensors.index.json"):
        os.truncate(tmp_path / name, 2 * formats.MAX_HEADER_BYTES)
        with pytest.raises(InvalidModel, match="over 100 MB"):
            formats.check_contents(tmp_path, {name})


def test_names_that_claim_endless_shards():
    paths = {f"w{number}-00001-of-99999.safetensors" for number in range(10_000)}

    assert formats.missing_file(paths) == "w0-00002-of-99999.safetensors"
