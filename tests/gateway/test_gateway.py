"""The gateway as a process: its settings, its guard, its limits and its end."""

import json
import os
import signal
import socket
from contextlib import ExitStack

import psutil
import pytest

from modelshelf.gateway._limits import MAX_BODY_BYTES, MAX_REQUESTS_A_MODEL
from modelshelf_sidecar.contract.owner import read_owner
from modelshelf_sidecar.shared.descriptors import allow_more_descriptors
from support.gateway import LOADER
from support.helpers import accepts, until, write
from support.servers import handler_model, under
from support.sidecar import OFTEN, run


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", {"wait/w": "wait", "one/1/w": "1", "two/w": "2"})


@pytest.fixture
def local(gateway, models):
    return gateway("--models", models, *LOADER)


def request(target, body, length=None):
    head = f"POST {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def test_a_bucket_is_served_and_updated_with_no_failed_request(gateway, bucket, background):
    bucket.put({"m/1/w": "1"})
    served = gateway("--models", bucket.uri, "--log-format", "json", *LOADER, *OFTEN)
    assert served.predict("m", [0]).json == {"predictions": [1]}

    def call_until_updated():
        while (reply := served.predict("m", [0])).json != {"predictions": [2]}:
            assert reply.json == {"predictions": [1]}

    callers = [background(call_until_updated) for _ in range(4)]
    bucket.put({"m/2/w": "2"})

    assert [caller.result(30) for caller in callers] == [None] * 4
    events = [json.loads(line).get("event") for line in served.log.splitlines()]
    assert [event for event in events if event] == ["fetch", "fetch", "refresh"]


def test_its_own_sidecar_comes_back_and_goes_with_it(local):
    os.kill(first := read_owner(local.cache)["pid"], signal.SIGKILL)

    assert local.predict("two", [0]).json == {"predictions": [2]}
    second = psutil.Process(read_owner(local.cache)["pid"])
    assert second.pid != first
    local.kill()
    until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)


def test_with_a_running_sidecar_and_one_token(serve, gateway, models, tmp_path):
    token = "--token-file", write(tmp_path, {"token": "s3cret\r\n"}) / "token"
    sidecar, signed = serve("--models", models, *token), {"Authorization": "Bearer s3cret"}
    served = gateway(
        "--sidecar", sidecar.url, "--preload", "one", "--preload", "no", *token, *LOADER
    )

    until(lambda: served.get("/v2/health/ready").status == 200)
    assert served.get("/v2/models", signed).json == {"models": ["one"]}
    assert [served.get(t).status for t in ("/v2/models", "/v2", "/v2/health/live")] == [
        401,
        401,
        200,
    ]
    assert served.predict("one", [0]).headers["WWW-Authenticate"] == "Bearer"
    sidecar.stop()
    assert served.post("/predictions/one", "[0]", signed).json == [1]
    assert served.get("/v2/models/one/ready", signed).status == 200
    missed = served.get("/v2/models/two/ready", signed)
    assert (missed.status, missed.headers["Retry-After"]) == (503, "1")


def test_a_preload_waits_for_a_sidecar_that_starts_later(serve, gateway, models):
    (sidecar := serve("--models", models)).stop()
    served = gateway("--sidecar", sidecar.url, "--preload", "one", *LOADER)
    assert served.get("/v2/health/ready").status == 503

    sidecar.start()
    until(lambda: served.get("/v2/health/ready").status == 200)
    assert served.get("/v2/models").json == {"models": ["one"]}


def test_with_batching_each_instance_is_an_item_for_a_loader(gateway, models):
    served = gateway(
        "--models", write(models, {"shout/w": "shout"}), "--max-batch-size", "2", *LOADER
    )

    assert served.predict("shout", list("abc")).json == {"predictions": list("ABC")}
    assert served.predict("shout", ["a", 1]).status == 500


def test_a_second_signal_ends_the_wait(local, tmp_path, background):
    background(local.post, "/predictions/wait", str(tmp_path))
    until((tmp_path / "begun").exists)

    for said in "waiting for 1 requests", "giving up on 1 requests":
        local.process.send_signal(signal.SIGINT)
        until(lambda: said in local.log, seconds=15)  # noqa: B023
    assert local.process.wait(20) == 0


def test_web_pages_are_kept_out(local):
    for headers in {"Origin": "https://pages.example"}, {"Host": "pages.example"}:
        assert local.post("/predictions/one", "[0]", headers).status == 403


def test_one_file_holds_all_settings(gateway, models, tmp_path):
    write(models, under("handler/1", handler_model("def handle(data, _): return data and ['hi']")))
    config = "models: models\ntoken_file: token\ntrust_code: Yes\nmemory_budget: 1GiB\n"
    write(tmp_path, {"config.yaml": f"{config}runtime: torchserve-handlers", "token": "t"})
    served = gateway("--config", tmp_path / "config.yaml", env={"MODELSHELF_DISK_BUDGET": "5MB"})

    assert served.post("/predictions/handler", "", {"Authorization": "Bearer t"}).json == b"hi"
    stats = until(lambda: (stats := served.own_sidecar.stats())["predictors"] and stats)
    assert (stats["disk"]["budget"], stats["predictors"][0]["memory"]["budget"]) == (5e6, 2**30)


def test_bad_settings_are_told_why(models, tmp_path, background):
    def error(flags):
        done = run("gateway", *flags.split(), cwd=tmp_path, env={"MODELSHELF_CACHE_DIR": "c"})
        return done.returncode, done.stderr

    causes = {
        "": "no models to serve",
        "--models models --listen 0.0.0.0:8080": "needs a token",
        "--models models --sidecar localhost:1": "has its own --models",
        "--models models --loader nowhere:load": "No module named 'nowhere'",
        "--models models --loader loader.py": "MODULE:NAME",
        "--models models --runtime tritton": "takes one of triton",
        "--models models --runtime triton=localhost:1": "missing a required argument: 'folder'",
        "--models models --runtime triton,folder=f,max_models=many": "a whole number",
        "--models models --runtime ,": "takes one of triton",
        "--models models --runtime json:loads": "is a --loader",
        "--models models --memory-budget lots": "--memory-budget: 'lots' is not a size",
        "--models models --max-batch-size 0": "--max-batch-size",
    }
    for flags, done in {flags: background(error, flags) for flags in causes}.items():
        code, said = done.result()
        assert (code, causes[flags] in said, said.count("\n")) == (2, True, 1), said


def test_a_body_over_the_limit_is_refused_unread(local):
    with socket.create_connection(("127.0.0.1", local.port), timeout=10) as link:
        link.sendall(request("/predictions/one", "", length=MAX_BODY_BYTES + 1))
        assert link.recv(1000).split()[1] == b"413"
    reply = local.post("/predictions/one", iter([bytes(1 << 20)] * 65))
    assert (reply.status, "64 MiB" in reply.json["message"]) == (413, True)


def test_overload_is_refused_and_spares_other_models(local, tmp_path):
    allow_more_descriptors()
    with ExitStack() as links:
        for _ in range(MAX_REQUESTS_A_MODEL + 20):
            link = links.enter_context(socket.create_connection(("127.0.0.1", local.port)))
            link.sendall(request("/predictions/wait", str(tmp_path)))

        refused = until(
            lambda: (reply := local.get("/v2/models/wait/ready")).status > 200 and reply
        )
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert local.predict("one", [0]).json == {"predictions": [1]}
    until(lambda: local.get("/v2/models/wait/ready").status == 200)  # Its callers have hung up.


def test_sigterm_ends_what_has_begun(local, tmp_path, background):
    sidecar = psutil.Process(read_owner(local.cache)["pid"])
    with socket.create_connection(("127.0.0.1", local.port), timeout=20) as uploading:
        uploading.sendall(request("/predictions/two", "[4", length=4))
        running = background(local.post, "/predictions/wait", str(tmp_path))
        until((tmp_path / "begun").exists)

        local.process.terminate()
        until(lambda: not accepts(local.port))
        uploading.sendall(b"0]")  # This one is a miss, so the sidecar must still be there.
        assert uploading.makefile("rb").read().endswith(b"[42]")
    (tmp_path / "go").touch()

    assert running.result().json == b"done"
    assert local.process.wait(20) == 0
    until(lambda: not sidecar.is_running())
    assert "Traceback" not in local.log
