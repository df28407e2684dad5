"""Predictors and their sidecar together."""

import http.client
import json
import os
import time

import pytest

from modelshelf import ModelNotFound, ModelNotReady, Predictor
from support.helpers import MiB, content, until
from support.sidecar import run


def loaded(predictor):
    return [model["name"] for model in predictor.stats()["loaded"]]


def reported(sidecar, name):
    return [entry["version"] for entry in sidecar.status(name)["predictors"]]


@pytest.fixture
def room_for_two(serve, bucket):
    bucket.put({f"{name}/1/w": content(name, MiB) for name in "abcd"})
    return serve("--models", bucket.uri, "--disk-budget", "2.5MiB")


def test_idle_models_give_way_when_the_disk_is_full(room_for_two, attach):
    first, second = attach(room_for_two), attach(room_for_two)
    first.load("a")
    second.load("a")
    second.load("b")

    assert first.predict("c", None) == content("c", MiB)[:9]
    assert (loaded(first), loaded(second)) == (["c"], ["b"])
    assert room_for_two.cached() == {"b", "c"}


def test_a_model_in_use_does_not_give_way_until_its_call_ends(room_for_two, attach):
    predictor = attach(room_for_two)
    predictor.load("a")
    held_by_another = room_for_two.client.load("a")
    with predictor.use("b"):
        with pytest.raises(ModelNotReady):
            room_for_two.client.load("c", timeout=0.5)
        assert "b" in loaded(predictor)

    room_for_two.path("c")
    assert room_for_two.cached() == {"a", "c"}
    held_by_another.close()


def test_hits_in_memory_reach_the_stats_and_the_disks_order(room_for_two, attach):
    predictor = attach(room_for_two)
    predictor.load("a")
    predictor.load("b")
    for _ in range(50):
        predictor.predict("a", None)

    stats = until(lambda: (s := room_for_two.client.stats())["memory_hits"] == 50 and s)
    predictor.load("c")

    (shown,) = stats["predictors"]
    assert (stats["hits"], stats["misses"]) == (50, 2)
    assert (shown["pid"], shown["models"], shown["hits"]) == (os.getpid(), 2, 50)
    assert shown["memory"]["used"] >= 2 * MiB
    assert room_for_two.cached() == {"a", "c"}


def test_a_restart_is_not_noticed_and_the_link_comes_back(room_for_two, attach, background):
    predictor, restarted = attach(room_for_two), []
    predictor.load("a")
    predictor.load("b")

    def keep_calling():
        answers = set()
        while not restarted:
            answers.add(predictor.predict("b", None))
            time.sleep(0.001)
        return answers

    calls = background(keep_calling)
    restarted.append(room_for_two.crash_and_restart())

    assert calls.result() == {content("b", MiB)[:9]}
    predictor.load("c")
    assert len(loaded(predictor)) == 2


def test_predictors_follow_a_refresh_and_a_deletion(sidecar, bucket, attach):
    bucket.put({"m/1/w": "one", "other/w": "w"})
    predictors = attach(sidecar), attach(sidecar)
    for predictor in predictors:
        predictor.load("m")
    bucket.put({"m/2/w": "two"})

    sidecar.client.refresh("m")
    until(lambda: [predictor.predict("m", None) for predictor in predictors] == [b"two"] * 2)

    bucket.delete("m/1/w", "m/2/w")
    with pytest.raises(ModelNotFound):
        sidecar.client.refresh("m")
    until(lambda: not sidecar.status("m")["snapshots"])


def test_status_says_what_each_serves_and_why(sidecar, bucket, attach, program):
    bucket.put({"m/1/w": "one", "m/2/w": "broken"})
    attach(sidecar).load("m")
    others = [program() for _ in range(3)]
    for other, call in zip(others, ["load('m')", "load('m', 1)", "stats()"], strict=True):
        other.do(f"p = Predictor(sidecar={sidecar.url!r}, loader=str); p.{call}")
    until(lambda: reported(sidecar, "m") == [1, 2, 1])
    until(lambda: len(sidecar.client.stats()["predictors"]) == 4)

    shown = run("status", "m", "--sidecar", sidecar.url).stdout

    rows = [line.split(maxsplit=2) for line in shown.splitlines()]
    assert ["latest", "version", "2"] in rows
    assert [row[1:] for row in rows[-4:]] == [
        ["1", "cannot load 'm' version 2: ValueError: these weights are [31mbroken"],
        ["2", "the latest"],
        ["1", "was asked for that version"],
        ["-", "not in its memory"],
    ]
    assert f":{others[0].process.pid} " in run("stats", "--sidecar", sidecar.url).stdout

    others[0].kill()
    until(lambda: reported(sidecar, "m") == [1, 1])


def test_the_event_stream_for_any_client(sidecar, bucket):
    bucket.put({"m/1/w": "one"})
    sidecar.path("m")
    connection = http.client.HTTPConnection("127.0.0.1", sidecar.port, timeout=20)
    connection.request("GET", "/v1/events")
    stream = connection.getresponse()
    bucket.put({"m/2/w": "two"})
    refreshed = sidecar.client.refresh("m")

    assert sidecar.stop() == 0

    assert stream.headers["Content-Type"] == "text/event-stream"
    kind, data = [line for line in stream.read().decode().splitlines() if line.strip(":")]
    assert kind == "event: revision"
    expected = {"name": "m", "version": 2, "revision": refreshed["revision"]}
    assert json.loads(data.removeprefix("data: ")) == expected
    connection.close()


def test_the_link_carries_the_token(serve, bucket, tmp_path):
    (tmp_path / "token").write_text("s3cret")
    sidecar = serve("--models", bucket.uri, "--token-file", tmp_path / "token")

    with Predictor(sidecar=sidecar.url, token="s3cret") as predictor:
        (shown,) = until(lambda: predictor.stats()["predictors"])
        assert shown["id"] == predictor.stats()["predictor"]["id"]
