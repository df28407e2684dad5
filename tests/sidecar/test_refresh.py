import shutil

import pytest

from modelshelf import CacheFull, InvalidModel, ModelNotFound, UpstreamError
from support.helpers import MiB, content, read, until
from support.relay import Answer


def test_a_new_version_and_a_rollback(sidecar, bucket, relay):
    bucket.put({"m/1/base": "base", "m/1/head": "1"})
    first = sidecar.load("m").json
    assert sidecar.client.refresh("m") == {
        "changed": False,
        "version": 1,
        "revision": first["revision"],
    }

    bucket.put({"m/2/base": "base", "m/2/head": "2"})
    assert sidecar.client.refresh("m")["changed"]
    assert [request.key for request in relay.reads("m/2")] == ["m/2/head"]
    assert sidecar.load("m").json["version"] == 2

    bucket.put({"m/LATEST": "1"})
    assert sidecar.client.refresh("m")["version"] == 1
    assert sidecar.crash_and_restart().load("m").json == first | {"hit": True}


def test_an_overwritten_version_goes_when_its_lease_ends(sidecar, bucket):
    bucket.put({"m/1/w": "old"})
    with sidecar.client.load("m") as old:
        bucket.put({"m/1/w": "new"})
        assert sidecar.client.refresh("m")["revision"] != old.revision

        sidecar.crash_and_restart()
        assert read(old.path) == {"w": b"old"}
        assert read(sidecar.path("m", version=1)) == {"w": b"new"}

    until(lambda: not old.path.exists())
    assert sidecar.client.stats()["evictions"] == 0


def test_versions_below_the_latest_are_checked_too(sidecar, bucket):
    bucket.put({f"m/{version}/w": f"old{version}" for version in (1, 2, 3)})
    for version in (1, 2, "latest"):
        sidecar.path("m", version=version)
    bucket.put({"m/1/w": "new"})
    bucket.delete("m/2/w")

    assert not sidecar.client.refresh("m")["changed"]

    assert read(sidecar.path("m", version=1)) == {"w": b"new"}
    assert sidecar.load("m", version=2).status == 404


def test_a_version_by_number_is_not_taken_for_the_latest(sidecar, bucket):
    bucket.put({"m/1/w": "1", "m/2/w": "2"})
    sidecar.path("m", version=1)

    assert sidecar.restart().load("m").json["version"] == 2


def test_the_old_revision_serves_until_the_new_one_is_here(sidecar, bucket, relay, background):
    bucket.put({"m/1/w": "1"})
    sidecar.path("m")
    bucket.put({"m/2/w": "2"})
    gate = relay.gate_reads("m/2")
    slow = background(sidecar.client.refresh, "m")
    gate.wait()
    assert sidecar.load("m").json["version"] == 1

    bucket.put({"m/3/w": "3"})
    assert sidecar.client.refresh("m")["version"] == 3
    gate.open()
    slow.result()

    assert sidecar.load("m").json["version"] == 3


def test_where_both_do_not_fit_the_old_one_serves_on(serve, bucket):
    bucket.put({"m/1/w": content(1, MiB)})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "1.5MiB")
    sidecar.path("m")
    bucket.put({"m/2/w": content(2, MiB)})

    with pytest.raises(CacheFull, match="goes on serving"):
        sidecar.client.refresh("m")
    assert (sidecar.load("m").json["version"], sidecar.client.stats()["refresh_blocked"]) == (1, 1)

    sidecar.client.evict("m")
    assert (sidecar.load("m").json["version"], sidecar.client.stats()["refresh_blocked"]) == (2, 0)


def test_a_pin_follows_the_latest(sidecar, bucket):
    bucket.put({"m/1/w": "1"})
    sidecar.client.pin("m")
    bucket.put({"m/2/w": "2"})
    sidecar.client.refresh("m")

    assert sidecar.ask("POST", "/v1/models/m/evict").refusal == (409, "in_use")
    assert sidecar.ask("POST", "/v1/models/m/evict", {"version": "latest"}).status == 409
    assert sidecar.client.evict("m", 1) == [1]


def test_only_a_listing_without_the_model_deletes_it(sidecar, bucket, relay):
    bucket.put({"m/1/w": "w"})
    path = sidecar.path("m")

    bucket.put({"m/LATEST": "nothing"})
    with pytest.raises(InvalidModel):
        sidecar.client.refresh("m")
    relay.fault = lambda request: Answer(403, "AccessDenied")
    with pytest.raises(UpstreamError):
        sidecar.client.refresh("m")
    relay.fault = lambda request: None
    bucket.delete("m/1/w", "m/LATEST")
    with pytest.raises(UpstreamError, match="goes on serving"):
        sidecar.client.refresh("m")
    assert sidecar.path("m") == path

    bucket.put({"other/w": "w"})
    with pytest.raises(ModelNotFound):
        sidecar.client.refresh("m")
    assert sidecar.load("m").status == 404
    until(lambda: not path.exists())


def test_a_latest_file_whose_only_version_is_gone_changes_nothing(sidecar, bucket):
    bucket.put({"m/LATEST": "3", "m/config.pbtxt": "c", "m/README.md": "r", "m/3/w": "w"})
    path = sidecar.path("m")
    bucket.delete("m/3/w")

    with pytest.raises(InvalidModel, match="says '3'"):
        sidecar.client.refresh("m")
    assert sidecar.path("m") == path


def test_the_latest_is_not_evicted_for_an_older_version(serve, bucket):
    bucket.put({f"m/{version}/w": content(version, MiB) for version in (1, 2)})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB")
    latest, _ = sidecar.path("m"), sidecar.path("m", version=1)
    bucket.put({"m/1/w": content("new", MiB)})

    assert sidecar.client.refresh("m")["version"] == 2
    assert latest.exists()


def test_two_refreshes_do_not_hold_each_others_room(serve, bucket, background):
    bucket.put({f"{name}/1/w": content(name, MiB) for name in "ab"})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB")
    for name in "ab":
        sidecar.path(name)
    bucket.put({f"{name}/2/w": content(name * 2, MiB) for name in "ab"})

    refreshes = [background(sidecar.client.refresh, name) for name in "ab"]

    assert [refresh.result()["version"] for refresh in refreshes] == [2, 2]


def test_a_flawed_version_is_fetched_once_while_a_log_beside_it_grows(sidecar, bucket, relay):
    bucket.put({"m/1/w": "one", "m/2/model.safetensors": "cut short", "m/log.txt": "0"})

    def write_to_the_log(request):
        if "list-type" in request.query:  # Later, it could change under its own read.
            bucket.put({"m/log.txt": str(len(relay.requests))})

    relay.fault = write_to_the_log

    assert sidecar.load("m", timeout=20).json["version"] == 1
    assert len(relay.reads("m/2/")) == 1


def test_files_deleted_behind_its_back_come_again(sidecar, bucket):
    files = {"a": b"a", "b": b"b"}
    bucket.put({f"m/1/{name}": data for name, data in files.items()})

    def settled_path():
        """A check that is still running would find the loss first."""
        path = sidecar.path("m")
        until(lambda: not any(s["checking"] for s in sidecar.status("m")["snapshots"]))
        return path

    shutil.rmtree(settled_path())
    assert read(sidecar.path("m")) == files

    (settled_path() / "a").unlink()
    assert not sidecar.client.refresh("m")["changed"]
    assert read(sidecar.path("m")) == files
