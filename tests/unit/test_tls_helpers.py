"""Large reads under TLS, which helper processes decrypt."""

import gc
import itertools
import os
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from modelshelf_sidecar.sources.http import connections as dialling
from modelshelf_sidecar.sources.http.answer import NoAnswer
from modelshelf_sidecar.sources.http.connections import Connections
from modelshelf_sidecar.tls import pool
from modelshelf_sidecar.tls.trust import Trust
from support.helpers import MiB, content, has_ended, until
from support.relay import CUT, STALL, Relay

DATA = content("weights", 5 * MiB)
LARGE = {"Range": f"bytes=1-{3 * MiB}"}


@pytest.fixture
def trust(authority, tmp_path):
    return Trust(str(tmp_path / "ca.pem"))


@pytest.fixture
def server(site, tls):
    site.data = DATA
    yield (relay := Relay(site.server_port, tls))
    relay.stop()


def helpers_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("tls.helper" in " ".join(child.cmdline()))
    return found


def holders(server):
    """The helpers that are connected to it."""
    return [
        helper
        for helper in helpers_of(os.getpid())
        for link in helper.net_connections()
        if link.raddr and link.raddr.port == server.server_port
    ]


def body(connections, headers=LARGE, got=None):
    got = bytearray() if got is None else got
    with connections.get("/models/w", headers) as answer:
        for piece in answer.body(MiB):
            got += piece
    return got


@pytest.mark.parametrize("framing", ["length", "chunks"])
def test_a_large_read_goes_through_a_helper_whose_connection_is_used_again(secure_site, framing):
    secure_site.data, secure_site.framing = DATA, framing
    connections = Connections(secure_site.url, Trust(os.environ["REQUESTS_CA_BUNDLE"]), None)

    assert body(connections, {"Range": "bytes=0-999"}) == DATA[:1000]
    assert not holders(secure_site)
    for padding in "", "x" * 40_000:  # The second request takes several TLS records.
        assert body(connections, LARGE | {"X-Padding": padding}) == DATA[1 : 3 * MiB + 1]
        assert len(holders(secure_site)) == 1

    connections.drop_idle()
    until(lambda: not holders(secure_site))


@pytest.mark.parametrize(("fault", "said"), [(CUT, "cut short"), (STALL, "TimeoutError")])
def test_all_that_came_before_a_fault_is_given(server, trust, fault, said):
    server.fault, got = lambda request: fault, bytearray()

    with pytest.raises(NoAnswer, match=said):
        body(Connections(server.url, trust, None, 1), {"Range": f"bytes=0-{3 * MiB + 99}"}, got)

    assert got == DATA[: 3 * MiB // 2 + 50]
    until(lambda: not holders(server))


def test_a_helper_checks_the_authority_and_the_host(server, trust):
    elsewhere = server.url.replace("127.0.0.1", "localhost")
    for url, trusted in (server.url, Trust()), (elsewhere, trust):
        with pytest.raises(NoAnswer, match="CERTIFICATE_VERIFY_FAILED"):
            body(Connections(url, trusted, None))

    assert not server.requests
    assert len(body(Connections(elsewhere, Trust(verify=False), None))) == 3 * MiB


def test_a_helper_shows_the_clients_certificate(server, tls, authority, trust, tmp_path):
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    own = tmp_path / "own.pem"
    authority.issue_cert("me.example").private_key_and_cert_chain_pem.write_to_path(own)

    with pytest.raises(NoAnswer):
        body(Connections(server.url, trust, None))
    known = trust._replace(client_certificate=str(own))
    assert len(body(Connections(server.url, known, None))) == 3 * MiB


def test_a_helper_reads_through_a_proxys_tunnel(server, trust):
    proxy = Relay(server.server_port)
    connections = Connections(server.url, trust, proxy.url)
    try:
        assert body(connections) == DATA[1 : 3 * MiB + 1]
        assert (len(holders(proxy)), [r.method for r in proxy.requests]) == (1, ["CONNECT"])
        connections.drop_idle()
    finally:
        proxy.stop()


@pytest.mark.parametrize("python", ["/nowhere/python", "/bin/false"])
def test_where_no_helper_can_start_the_read_stays_here(server, trust, monkeypatch, caplog, python):
    monkeypatch.setattr(pool, "_in_turn", iter([pool._Helper()]))
    monkeypatch.setattr(sys, "executable", python)

    assert body(Connections(server.url, trust, None)) == DATA[1 : 3 * MiB + 1]
    assert "cannot use a TLS helper process" in caplog.text


def test_a_python_without_memfd_create_has_helpers_too(server, trust, monkeypatch):
    """conda's is one."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    connections = Connections(server.url, trust, None)

    assert (body(connections), len(holders(server))) == (DATA[1 : 3 * MiB + 1], 1)
    connections.drop_idle()


def test_a_bundle_that_is_gone_when_a_helper_needs_it(server, trust):
    connections = Connections(server.url, trust, None)
    os.unlink(trust.bundle)

    assert body(connections) == DATA[1 : 3 * MiB + 1]


def test_a_helper_that_is_stuck_is_replaced(server, trust, monkeypatch):
    monkeypatch.setattr(pool, "_in_turn", itertools.repeat(pool.HELPERS[0]))
    body(first := Connections(server.url, trust, None))
    [stuck] = holders(server)
    stuck.suspend()
    try:
        until(lambda: stuck.status() == psutil.STATUS_STOPPED)
        with monkeypatch.context() as hasty:
            hasty.setattr(dialling, "CONNECT_SECONDS", 0.1)
            hasty.setattr(pool, "_PING_SECONDS", 0.1)
            with pytest.raises(NoAnswer, match="Timeout"):
                body(Connections(server.url, trust, None))
        assert has_ended(stuck.pid)
    finally:
        first.drop_idle()
        with suppress(psutil.NoSuchProcess):
            stuck.kill()

    assert body(Connections(server.url, trust, None)) == DATA[1 : 3 * MiB + 1]


def test_a_helper_is_not_blamed_for_a_silent_server(server, trust, monkeypatch):
    monkeypatch.setattr(pool, "_in_turn", itertools.repeat(pool.HELPERS[0]))
    body(first := Connections(server.url, trust, None))
    [helper] = holders(server)
    monkeypatch.setattr(dialling, "CONNECT_SECONDS", 0.1)

    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(NoAnswer, match="Timeout"):
        body(Connections(f"https://127.0.0.1:{silent.getsockname()[1]}", trust, None))

    assert holders(server) == [helper]
    first.drop_idle()


def test_a_failed_read_frees_its_buffer_without_the_garbage_collector(server, trust):
    def buffers():
        return Path("/proc/self/maps").read_text().count("memfd:tls")

    def garble(request):
        os.write(request.connection.connection.fileno(), b"no TLS record")

    def garble_the_body(request):
        request.connection.wfile.write(b"HTTP/1.1 206 -\r\nContent-Length: 9\r\n\r\nhalf")
        garble(request)

    gc.disable()
    try:
        before = buffers()
        for server.fault in garble, garble_the_body:
            with suppress(NoAnswer):
                body(Connections(server.url, trust, None))
        assert buffers() <= before
    finally:
        gc.enable()


def test_a_fetch_outlives_its_helpers_and_they_end_with_the_sidecar(
    serve, server, site, trust, background
):
    site.data = content("larger", 16 * MiB)
    sidecar = serve("--model", f"m={server.url}/models/w", env={"REQUESTS_CA_BUNDLE": trust.bundle})
    faults = {2 * MiB: STALL}
    server.fault = lambda request: faults.pop(request.start, None)
    loading = background(sidecar.path, "m")
    until(lambda: any(f["fetched"] >= 15 * MiB for f in sidecar.status("m").get("fetches", ())))

    for helper in (killed := helpers_of(sidecar.process.pid)):
        helper.kill()

    assert killed
    assert loading.result().read_bytes() == site.data
    sidecar.client.evict("m")
    assert sidecar.path("m").read_bytes() == site.data
    helpers = helpers_of(sidecar.process.pid)
    assert 1 <= len(helpers) <= len(pool.HELPERS)
    sidecar.kill()
    until(lambda: all(has_ended(helper.pid) for helper in helpers))
