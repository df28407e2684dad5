"""What the page is told. test_page.py looks at the page itself, in a browser."""

from collections import Counter

from modelshelf_sidecar.base.counters import Counters
from modelshelf_sidecar.status.history import History
from support.helpers import KiB, content, until, write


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
