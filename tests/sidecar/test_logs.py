"""One line for each fetch, eviction, refresh and failure, and none for a hit."""

import json
import re
from datetime import datetime

import pytest

from modelshelf import InvalidModel
from support.helpers import MiB, content, until, write
from support.sidecar import OFTEN, run


def test_each_event_has_one_line_with_its_reason(serve, bucket, attach):
    bucket.put({f"{name}/1/w": content(name, MiB) for name in "abc"} | {"bad/w": "broken"})
    flags = "--disk-budget", "2.5MiB", "--log-format", "JSON", "--preload", "a"
    sidecar = serve("--models", bucket.uri, *flags, *OFTEN)
    until(lambda: sidecar.ask("GET", "/readyz").status == 200)

    for name in "abbbcc":
        sidecar.path(name)
    bucket.put({"c/2/w": "small"})
    until(lambda: sidecar.status("c")["latest"] == 2)
    sidecar.client.refresh("c")
    for _ in range(3):
        sidecar.load("absent")
        sidecar.ask("POST", "/v1/models/absent/refresh")
    with pytest.raises(InvalidModel):
        attach(sidecar).predict("bad", None)
    until(lambda: "in the predictor" in sidecar.log)
    sidecar.client.evict("b")
    sidecar.let_poll(10)

    lines = [json.loads(line) for line in sidecar.log.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    events = [line for line in lines if "event" in line]
    assert [(e["event"], e["model"], e.get("reason") or e["code"]) for e in events] == [
        ("fetch", "a", "a preload"),
        ("fetch", "b", "a request"),
        ("eviction", "a", "to make room for 'c' version 1"),
        ("fetch", "c", "a request"),
        ("fetch", "c", "a poll"),
        ("refresh", "c", "a poll"),
        ("refresh", "c", "a refresh"),
        ("failure", "absent", "not_found"),
        ("fetch", "bad", "a request"),
        ("failure", "bad", "invalid_model"),
        ("eviction", "b", "on request"),
    ]
    assert events[1].items() >= {"level": "info", "version": 1, "bytes": MiB}.items()
    assert len(lines) == len(events) + 2  # what it serves, and where it listens


def test_plain_lines_hold_others_text_on_one_line(serve, tmp_path, attach):
    sidecar = serve("--models", write(tmp_path / "models", {"bad/w": "broken"}))
    with pytest.raises(InvalidModel):
        attach(sidecar).predict("bad", None)

    until(lambda: "these weights are [31mbroken" in sidecar.log)
    for line in sidecar.log.splitlines():
        assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (INFO|WARNING) ", line)


def test_the_format_is_a_setting_like_any_other(serve, tmp_path):
    write(tmp_path, {"config.yaml": "models: models\nlog_format: json", "models/m/w": "w"})

    assert json.loads(serve("--config", tmp_path / "config.yaml").log.splitlines()[0])["message"]
    assert "write plain or json" in run("serve", env={"MODELSHELF_LOG_FORMAT": "xml"}).stderr
