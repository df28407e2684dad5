"""What `/metrics` counts. test_prometheus.py has a real Prometheus read it."""

import time

import pytest

from modelshelf import InvalidModel, ModelNotFound, ModelTooLarge
from support.helpers import KiB, MiB, content, free_port, until, write
from support.relay import Answer

MODELS = {f"{name}/1/w": content(name, MiB) for name in ("alpha", "beta", "gamma")}


def test_each_tier_counts_its_own(serve, bucket, attach):
    bucket.put(MODELS)
    sidecar = serve("--models", bucket.uri, "--disk-budget", "2560KiB")
    predictor = attach(sidecar, memory_budget=100, size_of=lambda _: 100)

    for name in ["alpha", "alpha", "beta", "alpha", "alpha", "gamma", "beta"]:
        predictor.predict(name, None)
    assert sidecar.load("absent").status == 404

    expected = {
        "hits_total:memory": 2,
        "misses_total:memory": 5,
        "evictions_total:memory": 4,
        "models:memory": 1,
        "used_bytes:memory": 100,
        "budget_bytes:memory": 100,
        "load_seconds_count": 5,
        "queue_wait_seconds_count:memory": 5,
        "hits_total:disk": 1,
        "misses_total:disk": 4,
        "evictions_total:disk": 2,
        "models:disk": 2,
        "budget_bytes:disk": 2560 * KiB,
        "used_bytes:disk": sidecar.client.stats()["disk"]["used"],
        "refetches_total": 1,
        "fetched_bytes_total": 4 * MiB,
        "fetch_seconds_count": 4,
        "miss_seconds_bucket:+Inf": 4,
        "queue_wait_seconds_count:disk": 4,
        "failures_total:not_found": 1,
        "leases:loaded": 1,
        "predictors": 1,
    }
    until(lambda: sidecar.metrics()["load_seconds_count"] == 5)
    assert {name: sidecar.metrics()[name] for name in expected} == expected
    assert not [name for name in sidecar.metrics() if "alpha" in name or "absent" in name]

    predictor.close()
    until(lambda: sidecar.metrics()["predictors"] == 0)
    assert sidecar.metrics()["misses_total:memory"] == 5  # A counter never goes down.


def test_what_is_evicted_on_request_is_no_refetch(sidecar, bucket):
    bucket.put(MODELS)
    sidecar.path("alpha")
    sidecar.client.evict("alpha")
    sidecar.path("alpha")

    assert sidecar.metrics().items() >= {"fetch_seconds_count": 2, "refetches_total": 0}.items()


def test_fetches_that_run_and_wait(serve, bucket, relay, background):
    bucket.put(MODELS)
    sidecar = serve("--models", bucket.uri, "--disk-budget", "1.5MiB")
    gate = relay.gate_reads("alpha")
    loads = [background(sidecar.path, "alpha")]
    gate.wait()
    loads.append(background(sidecar.path, "beta"))

    until(lambda: sidecar.metrics()["fetches:waiting"] == 1)
    assert sidecar.metrics()["fetches:running"] == 1
    assert sidecar.metrics()["reserved_bytes"] >= MiB
    gate.open()
    assert all(load.result() for load in loads)
    assert sidecar.metrics()["fetches:waiting"] == sidecar.metrics()["fetches:running"] == 0


def test_outdated_models_and_outages(polling, bucket, relay, attach):
    bucket.put({"a/1/w": "1", "b/1/w": "1", "never/1/w": "broken"})
    predictor = attach(polling)
    assert [predictor.predict(name, None) for name in "ab"] == [b"1", b"1"]
    with pytest.raises(InvalidModel):
        predictor.predict("never", None)

    def becomes(count):
        until(lambda: polling.metrics()["outdated_models"] == count)

    relay.fault = lambda request: Answer(403, "AccessDenied")
    until(lambda: polling.metrics()["poll_failures_total"] > 4)
    assert polling.metrics()["outdated_models"] == 0
    relay.fault = lambda request: None

    bucket.put({"a/2/model.safetensors": "cut short"})
    becomes(1)
    bucket.put({"b/2/w": "broken"})
    becomes(2)
    until(lambda: polling.metrics()["load_failures_total"] == 2)
    bucket.put({"a/LATEST": "1", "b/LATEST": "1"})
    becomes(0)
    assert time.time() - polling.metrics()["oldest_check_timestamp_seconds"] < 20


def test_only_the_ops_address_needs_no_token(serve, tmp_path):
    write(tmp_path, {"token": "s3cret", "models/m/w": "w"})
    ops = free_port()
    sidecar = serve(
        *("--models", tmp_path / "models", "--token-file", tmp_path / "token"),
        *("--ops-listen", f"127.0.0.1:{ops}", "--refresh-interval", "0"),
    )

    assert sidecar.ask("GET", "/metrics").status == 401
    assert sidecar.ask("GET", "/metrics", headers={"Authorization": "Bearer s3cret"}).status == 200
    assert sidecar.metrics(ops)["hits_total:disk"] == 0
    assert "oldest_check_timestamp_seconds" not in sidecar.metrics(ops)  # so that no alert fires
    assert [sidecar.ask("GET", path, port=ops).status for path in ("/", "/v1/overview")] == [
        404
    ] * 2


def test_every_call_that_fails_in_memory_counts_once(serve, tmp_path, attach):
    sidecar = serve("--models", write(tmp_path / "models", {"m/w": "w"}))
    predictor = attach(sidecar, memory_budget=10, size_of=lambda _: 11)

    for name in ["m"] * 5 + ["absent"] * 2:
        with pytest.raises((ModelTooLarge, ModelNotFound)):
            predictor.predict(name, None)

    until(lambda: sidecar.metrics()["misses_total:memory"] == 7)
    counts = {
        "failures_total:too_large": 5,
        "failures_total:not_found": 2,
        "load_failures_total": 1,
    }
    assert sidecar.metrics().items() >= counts.items()
