"""What an operator sees of a gateway's requests, and when it says that it is ready."""

import json

import pytest

from support.gateway import LOADER
from support.helpers import until, write
from support.relay import Answer
from support.sidecar import run

WORDS = {f"{word}/1/w": word for word in ("echo", "fail", "wait", "noisy", "nonsense")}


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", WORDS | {'a"b\\c/1/w': "echo"})


def test_requests_are_counted_by_model_and_unknown_names_make_no_series(gateway, models):
    served = gateway("--models", models, *LOADER)
    for name in "echo", "echo", "echo/versions/9", "fail", "nonsense", "a%22b%5Cc", "no1", "no2":
        served.predict(name, [1])
    served.post("/v2/models/echo/infer", "{")
    served.get("/v2/models/echo")

    counted = served.metrics()
    requests = {key: n for key, n in counted.items() if key.startswith("requests_total") and n}
    assert requests == {
        "requests_total:200:echo": 2,
        "requests_total:400:echo": 1,
        "requests_total:404:echo": 1,
        "requests_total:500:fail": 1,
        "requests_total:422:nonsense": 1,
        'requests_total:200:a"b\\c': 1,
        "requests_total:404:": 2,
    }
    assert counted["request_seconds_count:echo"] == counted["request_seconds_bucket:+Inf:echo"] == 4
    assert (counted["model_loads_total:loaded"], counted["model_loads_total:failed"]) == (3, 1)
    assert (counted["request_queue_seconds_count"], counted["models:disk"]) == (3, 4)

    until(lambda: "4, with 2 errors" in served.status("echo"))
    [worker] = served.own_sidecar.models()[1]["predictors"][0]["workers"]
    assert worker in [process.pid for process in served.workers]
    assert f"in the worker {worker}" in served.status("echo")
    assert "last request error  500" in served.status("fail")
    assert "ZeroDivisionError" in served.status("fail")


def test_models_past_the_cap_share_a_series():
    from modelshelf.gateway._metrics import MAX_MODELS, Metrics

    metrics = Metrics(models=None)
    for number in range(MAX_MODELS + 5):
        metrics.count_request(f"m{number}", 200, 0.01)

    counted = {s.labels["model"]: s.value for s in next(metrics.collect()).samples if s.value}
    assert (len(counted), counted[".other"]) == (MAX_MODELS + 1, 5)


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_and_the_wait_for_them(gateway, models, background, workers):
    flags = "--max-batch-size", 4, "--max-batch-delay", "30s", "--workers", workers
    served = gateway("--models", models, *LOADER, *flags)

    for call in [background(served.predict, "echo", [n]) for n in range(8)]:
        assert call.result().status == 200

    counted = served.metrics()
    assert [counted[f"batch_size_{key}"] for key in ("count", "sum", "bucket:2.0")] == [2, 8, 0]


def test_timeouts_and_deaths(gateway, models, tmp_path):
    served = gateway("--models", models, *LOADER, "--call-timeout", "300ms")

    assert served.post("/predictions/wait", str(tmp_path)).status == 500

    counted = served.metrics()
    assert (counted["timeouts_total:call"], counted["worker_deaths_total"]) == (1, 1)


@pytest.mark.not_forked
@pytest.mark.parametrize("workers", [0, 1])
def test_every_line_is_json_and_each_request_has_one(gateway, models, workers):
    flags = "--access-log", "--log-format", "json", "--workers", workers
    served = gateway("--models", models, *LOADER, *flags)
    body, tensor = {"instances": [1]}, ("x", "INT64", [1], [1])

    first = served.post("/v1/models/noisy:predict", body, {"X-Request-Id": "mine"})
    second = served.infer("noisy", tensor, id="in-the-body")
    third = served.post("/v1/models/no%0Ape:predict", body, {"X-Request-Id": "x" * 999})
    served.predict("fail", [1])
    served.get("/v2/health/ready")
    served.process.terminate()
    served.process.wait()

    lines = [json.loads(line) for line in served.log.splitlines()]
    keys = "model", "version", "code", "loaded", "request_id"
    assert [[line[k] for k in keys] for line in lines if line.get("event") == "request"][:3] == [
        ["noisy", 1, 200, True, first.headers["X-Request-Id"]],
        ["noisy", 1, 200, False, second.headers["X-Request-Id"]],
        [None, None, 400, False, third.headers["X-Request-Id"]],
    ]
    assert [first.headers["X-Request-Id"], second.headers["X-Request-Id"]] == [
        "mine",
        "in-the-body",
    ]
    assert {"100%", "from native code \ufffd", "{'input': [1]}"} <= {n["message"] for n in lines}
    assert sum(line.get("event") == "request" for line in lines) == 4


@pytest.mark.not_forked
def test_a_failure_to_start_is_json_too(models, tmp_path):
    flags = "--models", models, "--cache-dir", tmp_path / "c", "--loader", "no:such"
    said = run("gateway", *flags, "--log-format", "json")

    assert said.returncode == 2
    assert "no:such" in [json.loads(line) for line in said.stderr.splitlines()][-1]["message"]


@pytest.mark.parametrize("preload", [["--preload", "m"], []])
def test_it_is_ready_only_once_its_preloads_serve_and_stays_so(
    serve, gateway, bucket, relay, preload
):
    bucket.put({"m/1/w": "echo"})
    relay.fault = lambda _: Answer(403, "InvalidAccessKeyId")
    sidecar = serve("--models", bucket.uri, "--require-preload", *preload)
    served = gateway("--sidecar", sidecar.url, *LOADER, "--require-preload", *preload)

    def probes():
        return served.get("/v2/health/ready"), sidecar.ask("GET", "/readyz")

    until(lambda: "source denies access" in str(probes()[0].json))
    until(lambda: "upstream_denied" in probes()[1].message)
    assert [(reply.status, bucket.name in str(reply.json)) for reply in probes()] == [
        (503, False)
    ] * 2

    relay.fault = lambda _: None
    until(lambda: [reply.status for reply in probes()] == [200, 200])
    relay.fault = lambda _: Answer(503)
    sidecar.kill()
    assert served.get("/v2/health/ready").status == served.get("/metrics").status == 200
