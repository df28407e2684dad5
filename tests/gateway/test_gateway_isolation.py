"""What goes wrong with one model, or with the sidecar, leaves the gateway's other routes alone."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from modelshelf.predictor import host_of
from support.gateway import LOADER, in_this_process
from support.helpers import until, write
from support.relay import InThread
from support.sidecar import ask, run

ABOUT_ONE = "/v2/models/one", "/v2/models/one/ready", "/v1/models/one", "/v1/models/one/versions/1"


@pytest.fixture
def local(serve, tmp_path):
    return serve("--models", write(tmp_path / "models", {"one/1/w": "1", "café/w": "2"}))


def test_slow_explicit_loads_block_no_other_models_routes(
    sidecar, bucket, relay, gateway, background
):
    bucket.put({"one/1/w": "1"})
    served = gateway("--sidecar", sidecar.url, *LOADER)
    assert served.predict("one", [0]).status == 200
    silence = relay.gate(lambda request: True)
    loads = [background(served.post, f"/v2/repository/models/m{i}/load") for i in range(40)]
    until(lambda: [p["misses"] for p in sidecar.client.stats()["predictors"]] > [5])

    for target in ABOUT_ONE:
        assert background(served.get, target).result(10).status == 200
    assert background(served.post, "/v2/repository/models/one/unload").result(10).status == 200
    assert background(served.get, "/v2/models/one/ready").result(10).status == 200
    assert not any(load.done() for load in loads)
    silence.open()


def test_a_loaded_models_routes_answer_while_the_sidecar_is_frozen(local, gateway, background):
    served = gateway("--sidecar", local.url, *LOADER)
    assert served.predict("one", [0]).status == 200

    local.process.send_signal(signal.SIGSTOP)
    replies = [background(served.get, target) for target in ABOUT_ONE]

    assert [reply.result(10).status for reply in replies] == [200] * 4
    assert replies[0].result().json["versions"] == ["1"]


def test_a_miss_waits_a_while_for_a_sidecar_that_is_away(local, attach, background):
    predictor = attach(local)
    local.stop()
    with in_this_process(predictor, sidecar=0.1) as port:
        missed = ask(port, "POST", "/predictions/one", "[0]")
        assert (missed.status, missed.headers["Retry-After"]) == (503, "1")
        assert missed.json["type"] == "SidecarUnavailable"

    with in_this_process(predictor) as port:
        waiting = background(ask, port, "POST", "/predictions/one", "[0]")
        until(lambda: host_of(predictor)._manager.loading())
        local.start()
        assert waiting.result().status == 200


def test_a_name_that_is_not_ascii_is_served_under_an_ascii_locale(local, gateway):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    served = gateway("--sidecar", local.url, *LOADER, env=locale)

    assert served.predict("caf%C3%A9", [0]).json == {"predictions": [2]}


@pytest.fixture
def after_a_deletion(local):
    """The sidecar, behind a server that reports "one" as deleted at its source once told to."""
    told, error = threading.Event(), {"code": "not_found", "message": "there is no model 'one'"}
    gone = {"state": "absent", "versions": [], "latest": None, "last_error": error}

    class Reporting(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = 404, {"error": error}
            if not (self.path.startswith("/v1/events") or self.path.endswith("source=true")):
                reply = local.ask(self.command, self.path, body or None)
                status, answer = reply.status, reply.json
            for model in answer.get("models", []) if "/models?" in self.path else [answer]:
                if told.is_set() and "state" in model:
                    model.update(gone)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    (server := InThread(("127.0.0.1", 0), Reporting)).start()
    yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", delete=told.set)
    server.stop()


def test_a_deleted_model_is_gone_unless_it_is_loaded(after_a_deletion, gateway):
    sidecar = "--sidecar", after_a_deletion.url
    served = gateway(*sidecar, *LOADER)
    assert served.predict("one", [0]).status == 200

    after_a_deletion.delete()

    assert [served.get(target).status for target in ABOUT_ONE[1:]] == [200] * 3
    served.post("/v2/repository/models/one/unload")
    assert [served.get(target).status for target in ABOUT_ONE[1:]] == [404] * 3
    assert "gone: it has been deleted at its source" in run("status", "one", *sidecar).stdout
    assert run("ls", *sidecar).stdout.splitlines()[1].split()[:2] == ["one", "gone"]
