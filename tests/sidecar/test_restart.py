"""Stopping, and what a start makes of the folder."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.helpers import MiB, accepts, allocated, content, read, until, write
from support.relay import Answer
from support.sidecar import run


def snapshot_folder(sidecar, name):
    return Path(sidecar.load(name).json["lock"]).parent


@pytest.mark.not_forked
def test_sigterm_answers_the_waiters_and_leaves_nothing(sidecar, bucket, relay, background):
    bucket.put({"m/w": content("w", 5 * MiB)})
    gate = relay.gate_reads("m/", past=0)
    waiting = background(sidecar.load, "m")
    gate.wait()

    assert sidecar.stop() == 0

    assert waiting.result().refusal == (503, "not_ready")
    assert sidecar.leftovers() == []


def test_it_stops_cleanly_without_standard_input_and_output(serve, tmp_path):
    closing = ("sh", "-c", 'exec "$@" <&- >&-', "sh")

    assert serve("--models", tmp_path / "models", wrapper=closing).stop() == 0


def test_after_a_reboot_only_what_was_flushed_is_trusted(sidecar, bucket):
    bucket.put({"flushed/w": "f", "torn/w": "t", "crashed/w": "c"})
    folders = {name: snapshot_folder(sidecar, name) for name in ("flushed", "torn", "crashed")}
    sidecar.stop()
    for name in ("torn", "crashed"):
        (folders[name] / "flushed").unlink()
    for name in ("flushed", "torn"):
        record = json.loads((folders[name] / "record.json").read_text())
        (folders[name] / "record.json").unlink()
        write(folders[name], {"record.json": json.dumps(record | {"boot": "an earlier one"})})

    assert sidecar.start().cached() == {"flushed", "crashed"}
    assert sidecar.leftovers() == []
    until((folders["crashed"] / "flushed").exists)


@pytest.mark.parametrize("victim", ["files/w", "record.json", "lock"])
def test_a_damaged_snapshot_is_dropped_and_a_pinned_one_comes_back(sidecar, bucket, victim):
    bucket.put({"a/w": "aaa", "pinned/w": "ppp", "sound/w": "sss"})
    sidecar.client.pin("pinned")
    a, pinned, _ = (snapshot_folder(sidecar, name) for name in ("a", "pinned", "sound"))
    sidecar.stop()
    (a / victim).unlink()
    (pinned / "files/w").unlink()
    write(pinned, {"files/w": "p"})

    sidecar.start()

    until(lambda: sidecar.cached() == {"pinned", "sound"})
    assert read(sidecar.path("pinned")) == {"w": b"ppp"}


def test_a_damaged_snapshot_stays_for_its_holder_and_others_get_a_new_one(sidecar, bucket):
    bucket.put({"m/a": "a", "m/b": "b"})
    with sidecar.client.load("m") as lease:
        (lease.path / "a").unlink()

        assert read(sidecar.restart().path("m")) == {"a": b"a", "b": b"b"}
        assert read(lease.path) == {"b": b"b"}
    until(lambda: not lease.path.exists())


def test_a_pin_on_a_second_name_outlasts_a_restart_in_an_outage(sidecar, bucket, relay):
    bucket.put({"c.onnx": "onnx"})
    sidecar.path("c.onnx")
    sidecar.client.pin("c")
    relay.fault = lambda request: Answer(403)

    assert sidecar.restart().load("c").json["hit"]
    assert sidecar.ask("POST", "/v1/models/c.onnx/evict").status == 409


def test_a_copy_of_the_folder_serves_and_shares_its_files_again(serve, sidecar, bucket, tmp_path):
    bucket.put({f"{name}/base": content("base", MiB) for name in "ab"})
    for name in "ab":
        sidecar.path(name)
    sidecar.stop()
    copy = shutil.copytree(sidecar.cache, tmp_path / "copy")

    moved = serve("--models", bucket.uri, cache=copy)

    assert [moved.load(name).json["hit"] for name in "ab"] == [True, True]
    assert allocated(copy) < 1.2 * MiB


def test_a_name_that_now_leads_elsewhere_gets_the_other_model(sidecar, bucket):
    bucket.put({"m/w": "first", "other/w": "second"})
    sidecar.path("m")

    sidecar.restart("--model", f"m={bucket.uri}/other", "--model", f"renamed={bucket.uri}/m")

    assert read(sidecar.path("m")) == {"w": b"second"}
    assert sidecar.load("renamed").json["hit"]


def test_a_later_format_is_refused_untouched(tmp_path):
    files = {"modelshelf.json": b'{"format": 2}', "new/thing": b"x"}
    cache = write(tmp_path / "cache", files)

    refused = run("serve", "--models", tmp_path / "models", "--cache-dir", cache)

    assert "upgrade modelshelf" in refused.stderr
    assert read(cache) == files


def test_readiness_waits_for_preloads_and_not_for_those_that_fail(serve, bucket, relay):
    bucket.put({"m/w": "w"})
    gate = relay.gate_reads("m/")
    sidecar = serve("--models", bucket.uri, "--preload", "m", "--preload", "absent")
    assert sidecar.ask("GET", "/healthz").status == 200
    assert sidecar.ask("GET", "/readyz").refusal == (503, "not_ready")

    gate.open()

    until(lambda: sidecar.ask("GET", "/readyz").status == 200)
    assert sidecar.load("m").json["hit"]
    assert "going on without 'absent'" in sidecar.log


def test_a_request_during_the_start_waits_for_it(sidecar, bucket, background):
    bucket.put({"m/w": "w"})
    record = snapshot_folder(sidecar, "m") / "record.json"
    sidecar.stop()
    # A pipe in the record's place holds the start for as long as the test likes.
    saved = record.read_bytes()
    record.unlink()
    os.mkfifo(record)
    sidecar.launch()
    until(lambda: accepts(sidecar.port))

    early = background(sidecar.load, "m")
    assert sidecar.ask("GET", "/readyz").status == 503
    record.write_bytes(saved)

    assert early.result().json["hit"]
