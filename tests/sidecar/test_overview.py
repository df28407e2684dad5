"""What the page is told. test_page.py looks at the page itself, in a browser."""

from collections import Counter
from contextlib import suppress
from unicodedata import normalize
from urllib.parse import quote

import pytest

from modelshelf import ModelTooLarge
from modelshelf_sidecar.base.counters import Counters
from modelshelf_sidecar.status.history import History, Span
from modelshelf_sidecar.status.verdicts import of_disk
from support.helpers import KiB, MiB, content, until, write


def page_data(sidecar, query=""):
    return sidecar.ask("GET", f"/v1/overview?{query}").json


def test_the_bar_adds_up_to_the_disk_with_shared_files_counted_once(sidecar, bucket):
    base = content("base", 500 * KiB)
    bucket.put({f"m{number}/base": base for number in range(130)})
    for number in range(130):
        sidecar.path(f"m{number}")
    sidecar.ask("PUT", "/v1/models/m1/pin")

    with sidecar.client.load("m2"):
        seen = page_data(sidecar)

    counts = Counter()
    for segment in seen["segments"]:
        counts[segment["use"]] += segment["count"]
    assert counts == {"in_use": 1, "pinned": 1, "idle": 128}
    assert len(seen["segments"]) <= 123
    unowned = seen["stats"]["disk"]["used"] - sum(segment["bytes"] for segment in seen["segments"])
    assert 0 < unowned < 100 * KiB


def test_the_table_has_problems_first_and_can_be_searched(serve, tmp_path, attach):
    files = {f"Model-{number:02}/w": "w" for number in range(30)} | {"z/model.safetensors": "cut"}
    sidecar = serve("--models", write(tmp_path / "models", files))
    for name in files:
        sidecar.load(name.partition("/")[0])
    attach(sidecar).load("Model-07")

    def names(query):
        return [row["name"] for row in page_data(sidecar, query)["table"]["rows"]]

    until(lambda: names("")[:3] == ["z", "Model-07", "Model-00"])
    assert names("search=+model-2&group=idle") == [f"Model-2{digit}" for digit in range(10)]
    assert names("group=problem") == names("group=absent") == ["z"]
    assert names("page=1") == names("page=99") == [f"Model-{number}" for number in range(24, 30)]
    assert page_data(sidecar)["table"]["rows"][0]["error"]["code"] == "invalid_model"
    assert sidecar.client.stats()["hits"] == 1  # Looking is no use of a model.


def test_history_covers_the_last_hour_and_no_more():
    counters, now = Counters(), 0
    history = History(counters, lambda: now)

    while now < 3 * 3600:
        history.sample()
        counters.disk.hits, now = counters.disk.hits + 2, now + 2
        spans = history.spans()
        assert 1 <= len(spans) <= 60
        assert min(now, 3530) <= sum(span.hits for span in spans) == now - spans[0].start <= 3602


def row(sidecar):
    return page_data(sidecar)["table"]["rows"][0]


def health(sidecar):
    return " ".join(verdict["text"] for verdict in page_data(sidecar)["health"])


def test_it_says_which_version_serves_who_holds_it_and_why_not_the_newest(polling, bucket, attach):
    bucket.put({"m/1/w": "one"})
    predictor = attach(polling)
    predictor.load("m")
    polling.load("m", lease_seconds=60)
    bucket.put({"m/2/w": "broken"})

    until(lambda: row(polling)["why_not_newest"] == "2 cannot be loaded; 1 serves")
    [held, idle] = row(polling)["holders"]
    assert ("version 1: loaded in" in held, "under a timed lease" in held) == (True, True)
    assert (row(polling)["serves"], idle[:10]) == ("1", "version 2:")
    assert "served by version 2" not in polling.log
    until(lambda: health(polling) == "1 model has a problem: m.")
    until(lambda: polling.ask("POST", "/v1/models/m/evict", {"version": 2}).status == 200)
    assert "cannot be loaded; 1 serves" in row(polling)["why_not_newest"]

    bucket.put({"m/LATEST": "1"})
    until(lambda: row(polling)["why_not_newest"] == "LATEST holds it below version 2")
    until(lambda: health(polling) == "Nothing is wrong.")


def test_a_mistyped_bucket_is_named_with_its_endpoint_apart(serve, s3, relay):
    sidecar = serve("--models", "s3://mistyped/models")
    sidecar.load("m")

    assert f"the bucket s3://mistyped at {relay.url} exists" in health(sidecar)
    assert "s3://http" not in sidecar.log
    s3.bucket("mistyped").put({"n/w": "w"})
    sidecar.path("n")
    assert health(sidecar) == "Nothing is wrong."


def test_the_memory_is_judged_apart_from_the_disk(sidecar, bucket, attach):
    bucket.put({f"m{number}/w": "w" for number in range(6)} | {"large/w": bytes(11 * MiB)})
    predictor = attach(sidecar, memory_budget="10MiB", size_of=lambda _: 4 * MiB)
    for number in [*range(6)] * 2:
        predictor.predict(f"m{number}", None)

    until(
        lambda: "50.0% of requests had to load an evicted" in page_data(sidecar)["memory"]["text"]
    )
    assert health(sidecar) == "The memory is too small."
    with suppress(ModelTooLarge):
        attach(sidecar, memory_budget="10MiB").load("large")
    until(lambda: "no room in memory" in page_data(sidecar)["memory"]["text"])
    assert page_data(sidecar)["disk"]["text"].startswith("Too early to tell")


@pytest.mark.parametrize(
    ("seconds", "hits", "refetches", "tone"),
    [(3600, 0, 0, "idle"), (60, 9999, 0, "idle"), (600, 9999, 9, "good"), (9, 50, 1, "warning")],
)
def test_only_long_enough_traffic_makes_a_budget_large_enough(seconds, hits, refetches, tone):
    span = Span(0, seconds, hits, refetches, 0, refetches, 0, 0)
    assert of_disk([span], blocked_updates=0)["tone"] == tone


def test_a_search_says_where_a_model_is_and_a_failure_stays_listed(serve, tmp_path):
    apart = normalize("NFD", "Café")
    files = {f"{name}/w": "w" for name in (apart, "unasked")} | {"cut/model.safetensors": "cut"}
    sidecar = serve("--models", write(tmp_path / "models", files))
    sidecar.load("cut")
    for _ in range(101):
        sidecar.client.refresh(apart)

    def where(search, group="all"):
        return page_data(sidecar, f"search={quote(search)}&group={group}")["table"]["if_empty"]

    assert (where("CAFÉ"), where("café", "problem")[-len(apart) - 1 :]) == ("", f"{apart}.")
    assert where("unask") == "At the source, but not yet asked for on this machine: unasked."
    assert where("other") == "No model matches, here or at the source."
    assert ["'cut'" in line["message"] for line in page_data(sidecar)["failures"]] == [True]
