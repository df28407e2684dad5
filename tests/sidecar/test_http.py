"""The routes as any client meets them, and who may call them."""

import re
import socket
import time

import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate

from modelshelf import Client, Forbidden
from support.helpers import free_port, write
from support.sidecar import run


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", {"m/1/model.onnx": "onnx"})


@pytest.fixture
def local(serve, models):
    return serve("--models", models)


def test_every_route_answers_as_the_spec_says(sidecar, bucket):
    bucket.put({"m/1/model.onnx": "onnx"})
    spec = sidecar.ask("GET", "/openapi.json").json
    validate(spec)
    loaded = sidecar.load("m", lease_seconds=60).json
    lease, renewal = loaded["lease"], {"lease_seconds": 5}
    bodies = {"renew_lease": renewal, "begin_lease": renewal | {"lock": loaded["lock"]}}
    bodies["add"] = {"uri": bucket.uri}
    assert sidecar.ask("POST", "/v1/leases", renewal | {"lock": "/"}).refusal == (404, "not_found")
    assert lease["expires"] == pytest.approx(time.time() + 60, abs=30)

    seen = set()
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            if operation["operationId"] in ("events", "report"):  # They are in test_two_tiers.py.
                continue
            body = bodies.get(operation["operationId"])
            reply = sidecar.ask(method.upper(), path.format(name="m", id=lease["id"]), body)
            answer = operation["responses"].get(
                str(reply.status), operation["responses"]["default"]
            )
            schema = answer["content"][reply.headers.get_content_type()]["schema"]
            sent = reply.json.decode() if isinstance(reply.json, bytes) else reply.json
            OAS31Validator(schema | {"components": spec["components"]}).validate(sent)
            seen.add((operation["operationId"], reply.status))

    assert {entry for entry in seen if entry[1] != 200} == {("evict", 409), ("add", 403)}
    assert len(seen) == 19


def test_the_answer_to_a_load_and_the_counters(sidecar, bucket):
    bucket.put({"m/v7/w": "12345"})

    miss, hit = sidecar.load("m").json, sidecar.ask("POST", "/v1/models/m/load").json

    folder = re.fullmatch(r"(.*)/files/v7", miss["path"])[1]
    assert miss == {
        "name": "m",
        "version": 7,
        "revision": miss["revision"],
        "path": miss["path"],
        "bytes": 5,
        "local": False,
        "hit": False,
        "lock": f"{folder}/lock",
        "lease": None,
    }
    assert hit == miss | {"hit": True}
    assert sidecar.client.evict("m") == [7]
    assert sidecar.client.evict("m") == []
    counters = {"hits": 1, "misses": 1, "evictions": 1, "bytes_fetched": 5, "models": 0}
    assert sidecar.client.stats().items() >= counters.items()


def test_bad_requests_are_told_why(local):
    for body, cause in [
        ("{", "truncated"),
        ("[]", "Expected `object`"),
        (b"\xff", "utf-8"),
        ("[" * 50_000, "Expected `object`"),
        ({"version": "1.0"}, "not a version"),
        ({"version": -1}, "not a version"),
        ({"version": 10**30}, "not a version"),
        ({"version": True}, "$.version"),
        ({"lease_seconds": 0}, "$.lease_seconds"),
        ({"lease_seconds": 1e300}, "$.lease_seconds"),
        ({"timeout": "soon"}, "$.timeout"),
        ({"lease_second": 5}, "unknown field `lease_second`"),
    ]:
        reply = local.ask("POST", "/v1/models/m/load", body)
        assert (reply.refusal, cause in reply.message) == ((400, "bad_request"), True), reply.json

    assert local.ask("POST", "/v1/models/m/load", " " * 70_000).refusal == (413, "bad_request")
    assert local.ask("GET", "/v1/models?limit=0").refusal == (400, "bad_request")
    assert local.ask("GET", "/v1/models/m/load").refusal == (405, "bad_request")
    assert local.ask("GET", "/v1/models/absent").refusal == (404, "not_found")
    assert "%2F" in local.ask("POST", "/v1/models/a/b/load").message
    assert local.ask("POST", "/v1/models/m/load", "\ufeff{}\r\n".encode()).status == 200


def test_the_token_guards_all_but_the_probes(serve, models, tmp_path):
    write(tmp_path, {"token": "\ufeffs3cret\r\n"})
    ops = free_port()
    sidecar = serve(
        "--models", models, "--token-file", tmp_path / "token", "--ops-listen", f"127.0.0.1:{ops}"
    )

    for header in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic s3cret"}):
        for target in ("/v1/stats", "/openapi.json"):
            assert sidecar.ask("GET", target, headers=header).refusal == (401, "unauthorized")
    with pytest.raises(Forbidden, match="token="):
        sidecar.client.stats()
    assert Client(sidecar.url, token="s3cret").load("m").version == 1
    assert (
        run("stats", "--sidecar", sidecar.url, "--token-file", tmp_path / "token").returncode == 0
    )
    assert [sidecar.ask("GET", "/readyz", port=port).status for port in (None, ops)] == [200, 200]
    assert sidecar.ask("GET", "/v1/stats", port=ops).status == 404
    assert "s3cret" not in sidecar.log


def test_a_client_that_asks_before_it_sends_its_body(local):
    head = "POST /v1/models/m/load HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n"
    with socket.create_connection(("127.0.0.1", local.port), timeout=10) as link:
        link.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert link.recv(100).split()[1] == b"100"
        link.sendall(b"{}")
        assert link.recv(100).split()[1] == b"200"


def test_web_pages_are_kept_out(local):
    rebound = f"pages.example:{local.port}"
    for headers in [
        {"Origin": "https://pages.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": rebound, "Origin": f"http://{rebound}"},
    ]:
        assert local.ask("POST", "/v1/models/m/load", None, headers).refusal == (403, "forbidden")
    for headers in [{"Origin": local.url}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:1"}]:
        assert local.ask("POST", "/v1/models/m/load", None, headers).status == 200


def test_a_unix_socket(serve, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sidecar = serve("--models", models, "--listen", "unix:s")
    assert sidecar.client.load("m").path == models / "m/1"

    second = run("serve", "--models", models, "--listen", sidecar.url, "--cache-dir", "second")
    assert "another server listens there" in second.stderr

    assert sidecar.crash_and_restart().client.load("m").version == 1
    sidecar.stop()
    assert not (tmp_path / "s").exists()


def test_a_port_that_is_taken(local, models, tmp_path):
    second = run("serve", "--models", models, "--listen", local.url, "--cache-dir", tmp_path / "c")

    assert second.returncode == 2
    assert "Address already in use; choose another address" in second.stderr
