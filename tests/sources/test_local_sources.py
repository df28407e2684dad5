"""Local models are used in place, whatever else the sidecar serves."""

import os
import shutil

import pytest

from modelshelf import ModelNotFound
from support.helpers import MiB, content, fingerprint, read, write
from support.sidecar import Sidecar, run

NO_CREDENTIALS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


def test_a_local_model_beside_remote_ones_is_never_fetched(serve, bucket, relay, tmp_path):
    bucket.put({"mine/1/w": "the bucket's"})
    local = write(tmp_path / "mine", {"3/w": content("w", 2 * MiB)})
    before, asked = fingerprint(local), tmp_path / "credentials-were-asked-for"
    write(tmp_path, {"aws": f"[default]\ncredential_process = touch {asked}"})
    sidecar = serve(
        *("--models", bucket.uri, "--model", f"mine={local}", "--disk-budget", "1MiB"),
        env=NO_CREDENTIALS | {"AWS_CONFIG_FILE": tmp_path / "aws"},
    )
    used = sidecar.client.stats()["disk"]["used"]

    answer = sidecar.load("mine").json
    assert (answer["path"], answer["local"], answer["lock"]) == (str(local / "3"), True, None)
    assert sidecar.client.stats()["disk"]["used"] == used
    assert not sidecar.client.refresh("mine")["changed"]
    assert sidecar.client.evict("mine") == [3]

    assert sidecar.status("mine")["state"] == "absent"
    assert fingerprint(local) == before
    assert (relay.requests, asked.exists()) == ([], False)


def test_local_and_remote_models_serve_side_by_side(serve, bucket, tmp_path):
    bucket.put({"far/w": "remote"})
    local = write(tmp_path / "a b", {"near/w": "local"})
    sidecar = serve("--models", local.as_uri(), "--model", f"far={bucket.uri}/far/")

    with sidecar.client.load("near") as near, sidecar.client.load("far") as far:
        assert (near.local, read(near.path)) == (True, {"w": b"local"})
        assert (far.local, read(far.path)) == (False, {"w": b"remote"})


def test_a_store_given_as_dot_is_only_read_and_strays_are_no_models(tmp_path, monkeypatch):
    store = write(
        tmp_path / "store",
        {"good/1/model.onnx": "x", "single.pt": "x", "notes/todo.txt": "x", "README.md": "x"}
        | {".hidden/w": "x", "lost+found/7": "x", "kept/.keep": "", "__pycache__/a.pyc": "x"},
    )
    (store / "empty/1").mkdir(parents=True)
    for link, target in {"itself": "itself", "here": ".", "up": "..", "dangling": "gone"}.items():
        (store / link).symlink_to(target)
    (store / "good/1/back").symlink_to("../..")
    before = fingerprint(store)
    monkeypatch.chdir(store)
    sidecar = Sidecar(["--models", "."], tmp_path / "cache").start()
    try:
        listed = {model["name"]: model["format"] for model in sidecar.client.models(all=True)}
        good = sidecar.load("good").json
        strays = ["empty", "kept", "lost+found", "itself", "here", "up", "dangling", "README.md"]
        answers = {sidecar.load(name).status for name in strays}
    finally:
        sidecar.stop()

    assert listed == {"good": "onnx", "single": "torch", "notes": None}
    assert (good["path"], good["bytes"]) == (str(store / "good/1"), 1)
    assert answers == {404}
    assert fingerprint(store) == before


def test_a_cache_folder_inside_a_source_is_refused(tmp_path):
    refused = run("serve", "--models", ".", "--cache-dir", "cache", cwd=tmp_path)

    assert (refused.returncode, os.listdir(tmp_path)) == (2, [])
    assert "choose a cache folder outside it" in refused.stderr


def test_links_are_followed_and_the_path_is_resolved(serve, tmp_path):
    real = write(tmp_path / "real", {"a/w": "ab", "b/w": "abc", "blob": "onnx"})
    (real / "a/to_b").symlink_to("../b")
    (real / "b/to_a").symlink_to("../a")
    (models := tmp_path / "models").mkdir()
    (models / "m").symlink_to(real / "a")
    (models / "linked.onnx").symlink_to(real / "blob")
    sidecar = serve("--models", models)

    assert (sidecar.path("m"), sidecar.load("m").json["bytes"]) == (real / "a", 5)
    assert sidecar.path("linked") == models / "linked.onnx"


def test_a_deleted_version_is_not_handed_out(serve, tmp_path):
    models = write(tmp_path / "models", {"m/1/w": "1", "m/2/w": "2"})
    (models / "m/3").mkdir()
    sidecar = serve("--models", models)
    assert sidecar.path("m") == models / "m/2"

    shutil.rmtree(models / "m/2")

    assert sidecar.path("m") == models / "m/1"


def test_a_missing_folder_is_named_and_may_come_later(serve, tmp_path):
    sidecar = serve("--models", tmp_path / "later")
    with pytest.raises(ModelNotFound, match="later is no folder"):
        sidecar.client.models(all=True)

    write(tmp_path / "later", {"m/w": "w"})
    assert sidecar.client.refresh("m")["changed"]

    (tmp_path / "later").rename(tmp_path / "unmounted")
    assert sidecar.load("m").refusal == (404, "not_found")


def test_a_local_model_takes_leases_and_pins_that_outlast_a_restart(serve, tmp_path):
    sidecar = serve("--models", write(tmp_path / "models", {"m/w": "w"}))
    lease = sidecar.load("m", lease_seconds=600).json["lease"]
    sidecar.client.pin("m")

    sidecar.restart().path("m")

    assert sidecar.status("m")["snapshots"][0]["held_by"] == ["pin", lease["id"]]
