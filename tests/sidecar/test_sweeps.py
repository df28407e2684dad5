import re

import pytest

from support.helpers import Folder, MiB, content, until
from support.quick import QUICK, after
from support.relay import CUT, Answer
from support.sidecar import OFTEN

pytestmark = pytest.mark.also_on_minio

NAMES = [f"m{number:02}" for number in range(12)]
SMALL_PAGES = "from modelshelf_sidecar.catalog import sweep; sweep._FILES_A_REQUEST = 1"


def versions(sidecar):
    return {model["name"]: model["latest"] for model in sidecar.client.models()}


def is_sweep(request):
    return request.query.get("prefix") == "models/" and "delimiter" not in request.query


def let_sweep(relay, times):
    wanted = sum(map(is_sweep, relay.requests)) + times
    until(lambda: sum(map(is_sweep, relay.requests)) >= wanted)


@pytest.fixture
def sweeping(serve, bucket, relay):
    bucket.put({f"{name}/1/{file}": name for name in NAMES for file in "ab"})
    sidecar = serve("--models", bucket.uri, *OFTEN, wrapper=QUICK)
    for name in NAMES:
        sidecar.path(name)
    let_sweep(relay, 2)
    return sidecar


@pytest.mark.heavy
def test_a_thousand_models_cost_five_requests_and_change_within_two(
    serve, bucket, relay, background
):
    names = [f"m{number:04}" for number in range(1000)]
    bucket.put(
        {f"{name}/{file}": "1" for name in names for file in ("1/a", "1/b", "1/c", "LATEST")}
    )
    sidecar = serve("--models", bucket.uri, "--refresh-interval", "0")
    for load in [background(sidecar.path, name) for name in names]:
        load.result()
    until(lambda: not any(s["checking"] for m in sidecar.client.models() for s in m["snapshots"]))
    sidecar.restart("--refresh-interval", "1s").let_poll(1000)

    def sweeps():
        return sum(is_sweep(r) and "continuation-token" not in r.query for r in relay.requests)

    gate = relay.gate(is_sweep)
    gate.wait()
    del relay.requests[:-1]
    gate.open()
    until(lambda: sweeps() == 3)
    gate = relay.gate(lambda r: is_sweep(r) and "continuation-token" not in r.query)
    gate.wait()
    assert len(relay.requests) - 1 <= 5 * (sweeps() - 1)

    bucket.put({f"{name}/{file}": "2" for name in names for file in ("2/a", "LATEST")})
    before = sweeps()
    relay.gate(lambda r: is_sweep(r) and sweeps() > before + 1)  # It gets two, and no third.
    gate.open()
    until(lambda: set(versions(sidecar).values()) == {2}, seconds=120)
    assert len([request for request in relay.listings() if not is_sweep(request)]) <= 3


def test_a_sweep_finds_each_kind_of_change(sweeping, bucket, relay):
    def sweeps_alone_are_enough():
        relay.requests.clear()
        let_sweep(relay, 3)
        return all(map(is_sweep, relay.listings()))

    bucket.put({"m01/LABELS/canary": "1", "single.onnx": "one"})
    sweeping.path("m01", version="canary")
    sweeping.path("single")
    until(sweeps_alone_are_enough)  # A new model is polled alone until a sweep finds it idle.

    bucket.put({f"{name}/2/a": "two" for name in ("m00", "m01", "m02", "m11")})
    bucket.put(
        {"m01/LABELS/canary": "2", "m02/LATEST": "1", "m03/1/a": "anew", "single.onnx": "two"}
    )
    bucket.delete("m04/1/a", "m04/1/b")

    wanted = dict.fromkeys([*NAMES, "single"], 1) | {"m00": 2, "m01": 2, "m04": None, "m11": 2}
    until(lambda: versions(sweeping) == wanted)
    until(lambda: sweeping.load("m01", version="canary").json["version"] == 2)
    until(lambda: (sweeping.path("m03") / "a").read_text() == "anew")
    until(lambda: sweeping.path("single").read_text() == "two")


def test_a_local_repository_is_not_held_to_the_rate_of_polls(serve, tmp_path):
    (repository := Folder(tmp_path / "models")).put({f"t/{name}/1/w": "w" for name in NAMES})
    flags = "--name-depth", 2, "--refresh-interval", "100ms", "--poll-rate", 1
    sidecar = serve("--models", repository.uri, *flags)
    for name in NAMES:
        sidecar.path(f"t/{name}")

    repository.put({f"t/{name}/2/w": "w" for name in NAMES})

    until(lambda: set(versions(sidecar).values()) == {2})
    assert "with one listing" in sidecar.log


def test_an_upload_that_goes_on_is_not_taken(sweeping, bucket, relay):
    parts = iter(range(10_000))
    relay.fault = lambda r: bucket.put({f"m00/2/{next(parts)}": "w"}) if not r.is_read else None
    let_sweep(relay, 6)
    assert versions(sweeping)["m00"] == 1

    relay.fault = lambda _: None
    until(lambda: versions(sweeping)["m00"] == 2)


@pytest.mark.parametrize("fault", [Answer(403, "AccessDenied"), Answer(500), CUT, "short", "empty"])
def test_a_failed_or_cut_sweep_deletes_nothing_and_polls_take_over(sweeping, bucket, relay, fault):
    def end_early(request, status, headers, body):
        """It ends in the middle of a model, and says that it is complete."""
        if is_sweep(request) and fault in ("short", "empty"):
            start = rb"<Key>models/m05/1/b" if fault == "short" else b""
            body = re.sub(rb"<Contents>" + start + rb".*</Contents>", b"", body, flags=re.S)
        return status, {**headers, "Content-Length": len(body)}, body

    before = {name: sweeping.load(name).json["revision"] for name in NAMES}
    relay.amend, relay.fault = end_early, lambda r: fault if is_sweep(r) else None
    bucket.put({"m09/2/a": "two"})

    until(lambda: versions(sweeping)["m09"] == 2)
    sweeping.let_poll(4 * len(NAMES))
    now = {name: sweeping.load(name).json for name in NAMES}
    assert [name for name in NAMES if now[name]["revision"] != before[name]] == ["m09"]
    assert all(loaded["hit"] for loaded in now.values())


def test_a_repository_that_is_too_large_is_polled_model_by_model(serve, bucket, relay):
    bucket.put({f"{name}/1/w": "w" for name in NAMES})
    sidecar = serve("--models", bucket.uri, *OFTEN, wrapper=after(SMALL_PAGES))
    for name in NAMES:
        sidecar.path(name)

    let_sweep(relay, 1)
    sidecar.let_poll(5 * len(NAMES))

    assert 20 * sum(map(is_sweep, relay.requests)) < len(relay.listings())


@pytest.mark.parametrize("restarts", [False, True])
def test_an_update_is_no_use(serve, bucket, attach, restarts):
    bucket.put({f"{name}/1/w": name.encode() * 9 + content(name, MiB) for name in "abcd"})
    sidecar = serve("--models", bucket.uri, *OFTEN, "--disk-budget", "4.5MiB")
    predictor = attach(sidecar)
    for name in "abc":
        predictor.predict(name, None)
    until(lambda: sidecar.status("c")["predictors"])

    bucket.put({"a/1/w": content("anew", MiB)})
    until(
        lambda: len(sidecar.status("a")["snapshots"]) == 1 < sidecar.client.stats()["fetches"] - 2
    )
    assert [model["name"] for model in predictor.stats()["loaded"]] == ["a", "b", "c"]

    predictor.close()
    if restarts:
        sidecar.restart()
    bucket.put({"d/1/w": content("large", 2 * MiB)})
    sidecar.path("d")
    assert sidecar.cached() == {"b", "c", "d"}
