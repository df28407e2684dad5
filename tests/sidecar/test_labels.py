import json
import threading

import pytest

from modelshelf import ModelNotFound
from support.gateway import LOADER
from support.helpers import until
from support.relay import Answer
from support.sidecar import OFTEN, run

MODEL = {"m/1/w": "one", "m/2/w": "two", "m/3/w": "three", "m/LABELS/canary": "2\n"}


def canary(sidecar):
    return sidecar.load("m", version="canary").json.get("version")


@pytest.mark.parametrize("text", ["2", "\ufeffv2\r\n", '"002"', "2/\n\n"])
def test_a_label_as_people_write_and_ask_for_it(serve, repository, text):
    repository.put({"m/1/w": "1", "m/2/w": "2", "m/3/w": "3", "m/LABELS/Canary": text})
    sidecar = serve("--models", repository.uri)

    for spelling in ("canary", " CANARY/"):
        assert sidecar.load("m", version=spelling).json["version"] == 2
    assert sidecar.load("m", version="stable").refusal == (404, "not_found")
    assert "use one of canary" in sidecar.load("m", version="stable").message
    for wrong in ("1.0", "v1.2", "v1-2", "2025-13-01", "-1", "a/b", "*", "x" * 101):
        assert sidecar.load("m", version=wrong).refusal == (400, "bad_request")


def test_a_label_is_followed_with_no_failed_request(serve, repository, attach, background):
    repository.put(MODEL)
    sidecar, stop = serve("--models", repository.uri, *OFTEN), threading.Event()
    predictor = attach(sidecar)

    def word():
        return predictor.predict("m", None, version="canary")

    def call():
        while not stop.wait(0.002):
            word()

    assert (word(), predictor.predict("m", None)) == (b"two", b"three")
    caller = background(call)
    for files, expected in [
        ({"m/LABELS/canary": "1"}, b"one"),
        ({"m/1/w": "anew"}, b"anew"),
        ({"m/LABELS/canary": "3"}, b"three"),
    ]:
        repository.put(files)
        until(lambda expected=expected: word() == expected)
    for files, cause in [
        ({"m/LABELS/canary": "9"}, "which is no version there"),
        ({"m/0/w": "w", "m/0/SHA256SUMS": f"{'0' * 64}  w", "m/LABELS/canary": "0"}, "SHA256"),
        ({"m/2/w": "broken", "m/LABELS/canary": "2"}, "broken"),
    ]:
        repository.put(files)
        until(lambda cause=cause: cause in sidecar.error("m")["message"])
        assert run("refresh", "m", "--wait", "--sidecar", sidecar.url).returncode == 5
        assert word() == b"three"
    stop.set()
    caller.result()

    repository.delete("m/LABELS/canary")
    until(lambda: canary(sidecar) is None)
    until(lambda: len(sidecar.status("m")["predictors"]) == 1)
    with pytest.raises(ModelNotFound, match="no label 'canary'"):
        word()


def test_a_label_serves_through_an_outage_and_a_restart(polling, bucket, relay):
    bucket.put(MODEL)
    assert canary(polling) == 2
    bucket.put({"m/LABELS/canary": "1"})
    until(lambda: canary(polling) == 1)
    relay.fault = lambda _: Answer(403, "AccessDenied")

    polling.crash_and_restart().let_poll(3)

    assert canary(polling) == 1
    assert run("pull", "m:canary", "--sidecar", polling.url).stdout.endswith("/1\n")


def test_a_labels_deleted_version_serves_until_the_label_moves(polling, bucket):
    bucket.put(MODEL)
    canary(polling)
    bucket.delete("m/2/w")
    polling.let_poll(4)
    assert canary(polling) == 2

    bucket.put({"m/LABELS/canary": "3"})
    until(lambda: canary(polling) == 3 and polling.load("m", version=2).status == 404)


def test_the_commands_take_labels_and_say_what_holds_a_version_back(sidecar, bucket, attach):
    bucket.put({**MODEL, "m/LATEST": "1", "m:x/1/w": "another model", "other/1/w": "w"})

    def say(*arguments):
        return run(*arguments, "--sidecar", sidecar.url).stdout

    predictor = attach(sidecar)
    predictor.load("m", "canary")
    assert json.loads(say("pull", "m:canary", "--json"))["version"] == 2
    assert json.loads(say("pull", "m:x", "--json"))["name"] == "m:x"
    for said in say("refresh", "m", "--wait"), say("status", "m:canary"):
        assert "LATEST holds it below version 3" in said
        assert "version 2; that label holds it below version 3" in said
    assert "the label canary" in said

    assert predictor.evict("m", "canary") == [2]
    say("pull", "m@canary")
    assert say("evict", "m:canary") == "evicted m version 2\n"


def test_refresh_all_goes_on_past_a_failure(sidecar, bucket):
    bucket.put({f"{name}/1/w": "w" for name in "abcd"})
    for name in "abc":
        sidecar.path(name)
    bucket.put({"a/LATEST": "9", "b/2/w": "w"})

    done = run("refresh", "--all", "--wait", "--json", "--sidecar", sidecar.url)

    said = json.loads(done.stdout)
    assert {name: r["version"] for name, r in said["refreshed"].items()} == {"b": 2, "c": 1}
    assert (list(said["failed"]), done.returncode) == (["a"], 5)
    assert run("refresh", "a", "--all").returncode == run("refresh").returncode == 2


def test_each_route_of_the_gateway_takes_a_label_and_names_the_version(gateway, bucket):
    bucket.put({"m/1/w": "10", "m/2/w": "fail", "m/3/w": "30", "m/LABELS/old": "1"})
    served = gateway("--models", bucket.uri, *LOADER)
    tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [1]}

    for model, version in ("m/labels/old", 1), ("m/versions/old", 1), ("m", 3):
        for route, body in [
            (f"/v1/models/{model}:predict", {"instances": [1]}),
            (f"/v2/models/{model}/infer", {"inputs": [tensor]}),
            (f"/invocations/{model}", {"inputs": [1]}),
            (f"/predictions/{model}", "[1]"),
        ]:
            reply = served.post(route, body, {"Content-Type": "application/json"})
            assert f"[{version}1]" in json.dumps(reply.json)
            assert reply.headers["Modelshelf-Version"] == str(version)
    assert "'m' has no label 'new'" in served.predict("m/labels/new", [1]).json["error"]
    failed = served.predict("m/versions/2", [1])
    assert (failed.status, failed.headers["Modelshelf-Version"]) == (500, "2")
    [state] = served.get("/v1/models/m/labels/old").json["model_version_status"]
    assert state["version"] == "1"
    for route in "/v2/models/m/labels/{}", "/v2/models/m/labels/{}/ready":
        assert [served.get(route.format(label)).status for label in ("old", "new")] == [200, 404]
