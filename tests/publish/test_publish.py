import hashlib
import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest

import modelshelf
from modelshelf import (
    BadRequest,
    ChecksumMismatch,
    InvalidModel,
    ModelNotFound,
    UpstreamError,
    promote,
    rollback,
)
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.sources.base import File
from modelshelf_sidecar.tools.publish.stores import open_store
from support.archives import tar
from support.clouds import connection_string
from support.forks import COMMAND, popen
from support.helpers import MiB, content, read, safetensors, write
from support.relay import Answer, Relay
from support.sidecar import environment, run

pytestmark = pytest.mark.also_on_minio

S3 = pytest.param("s3", marks=pytest.mark.on_s3)
AZURE = pytest.param("azure", marks=pytest.mark.outside)
everywhere = pytest.mark.parametrize("store", ["local", S3, "gcs", AZURE], indirect=True)
on_s3 = pytest.mark.parametrize("store", [S3], indirect=True)


@pytest.fixture
def sidecar(serve, store):
    return serve("--models", store.uri, "--refresh-interval", "0")


def latest(sidecar):
    sidecar.client.refresh("m")
    return (sidecar.path("m") / "w").read_text()


@everywhere
def test_from_a_publish_to_a_canary_a_promotion_and_a_rollback(store, publish, sidecar):
    files = {"w": b"one", "deep/er/größe 1.bin": content(1, 17 * MiB), "empty": b"", ".env": b"x"}
    model = f"{store.uri}/m/"

    assert publish({**files, ".git/HEAD": "x", "__pycache__/a.pyc": "x"}) == 1
    served = read(sidecar.path("m"))
    sums = [f"{hashlib.sha256(files[n]).hexdigest()}  {n}\n" for n in sorted(files)]
    assert served == {**files, "SHA256SUMS": "".join(sums).encode()}

    assert [publish("two", promote=False), publish("three", promote=False)] == [2, 3]
    assert promote(model, 3, label="Canary") == 3
    assert (latest(sidecar), sidecar.load("m", version="canary").json["version"]) == ("one", 3)
    assert (promote(model, "canary"), latest(sidecar)) == (3, "three")
    assert (rollback(model), latest(sidecar)) == (1, "one")
    with pytest.raises(ModelNotFound, match="no version that served before"):
        rollback(model)
    with pytest.raises(ModelNotFound, match="no version 9: choose one of 1, 2, 3"):
        promote(model, 9)


@everywhere
def test_publishers_at_once_each_get_a_number_and_the_highest_stays(publish, sidecar, background):
    calls = {word: background(publish, word) for word in "abcdef"}
    words = {call.result(): word for word, call in calls.items()}

    assert sorted(words) == [1, 2, 3, 4, 5, 6]
    assert {n: (sidecar.path("m", version=n) / "w").read_text() for n in words} == words
    assert latest(sidecar) == words[6]


@pytest.mark.parametrize("store", ["local", S3], indirect=True)
def test_an_unpromoted_version_serves_only_when_it_is_asked_for(store, publish, sidecar):
    store.put({"m/v7/w": "by hand", "m/8/saved_model.pb": "half of an upload"})

    assert publish("trial", promote=False) == 9
    assert latest(sidecar) == "by hand"
    assert (sidecar.path("m", version=9) / "w").read_text() == "trial"


def test_a_new_model_has_no_latest_until_one_is_promoted(store, publish, sidecar):
    publish("trial", promote=False)
    promote(store.uri / "m", 1, "canary")

    assert sidecar.load("m").refusal == (404, "not_found")
    assert "names no version" in sidecar.load("m").message
    assert sidecar.load("m", version="canary").json["version"] == 1
    assert sidecar.client.refresh("m")["labels"]["canary"]["version"] == 1
    assert run("check", store.uri).returncode == 0
    promote(store.uri / "m", 1)
    assert latest(sidecar) == "trial"


@pytest.mark.parametrize(
    ("steps", "rollbacks"),
    [
        ("publish publish publish", [2, 1]),
        ("publish trial publish", [1]),
        ("trial publish", []),
        ("trial trial promote:2 promote:1", [2]),
        ("publish publish rollback publish", [1]),
        ("publish publish publish promote:1", [3, 2, 1]),
        ("publish publish promote:2 promote:2", [1]),
        ("publish publish publish delete:2", [1]),
        ("upload:3 upload:5", [3]),
        ("upload:3 upload:5 trial publish", [5, 3]),
        ("publish trial publish upload:4 edit:4", [3, 1]),
        ("publish publish edit:nonsense promote:2", []),
    ],
)
def test_rollbacks_retrace_what_has_served(store, publish, steps, rollbacks):
    model = store.uri / "m"
    actions = {
        "publish": lambda: publish("w"),
        "trial": lambda: publish("w", promote=False),
        "rollback": lambda: rollback(model),
        "promote": lambda n: promote(model, n),
        "upload": lambda n: store.put({f"m/{n}/w": "w"}),
        "delete": lambda n: store.delete(f"m/{n}/w", f"m/{n}/SHA256SUMS"),
        "edit": lambda text: store.put({"m/LATEST": f"\ufeff{text}\r\n"}),
    }
    for step in steps.split():
        name, *arguments = step.split(":")
        actions[name](*arguments)

    assert [rollback(model) for _ in rollbacks] == rollbacks
    with pytest.raises(ModelNotFound):
        rollback(model)


@pytest.mark.parametrize("name", ["model.onnx", "model.tar.gz"])
def test_one_file(store, sidecar, tmp_path, name):
    data = b"onnx" if name == "model.onnx" else tar({"model.onnx": b"onnx"})
    file = write(tmp_path, {name: data}) / name

    assert run("publish", file, store.uri / "m").stdout == "1\n"
    assert (sidecar.path("m") / "model.onnx").read_bytes() == b"onnx"


@pytest.mark.parametrize(
    ("files", "error", "words"),
    [
        ({"model.safetensors": safetensors()[:-1]}, InvalidModel, "model.safetensors"),
        ({"saved_model.pb": "x"}, InvalidModel, "variables"),
        ({"model.onnx": "x", "modelshelf.yaml": "metod: a"}, InvalidModel, "method"),
        ({"w": "x", "SHA256SUMS": f"{'0' * 64}  w"}, ChecksumMismatch, "SHA256"),
        ({"w\nx": "x"}, InvalidModel, "rename it"),
        ({"w ": "x"}, InvalidModel, "rename it"),
        ({"w\udcff": "x"}, InvalidModel, "rename it"),
        ({"1/w": "x", "2/w": "x"}, BadRequest, "has version folders"),
        ({".keep": ""}, BadRequest, "there is no file"),
    ],
)
def test_what_is_flawed_is_refused_before_anything_is_written(store, publish, files, error, words):
    with pytest.raises(error, match=words):
        publish(files)
    assert not store.uri.exists()


@pytest.mark.parametrize(
    ("there", "address", "words"),
    [
        ({"m/w": "x"}, "m", "move its files into"),
        ({"m/1/w": "x"}, "", "add the model's name"),
        ({"m.onnx": "x"}, "m", "a model in one file"),
        ({"m.onnx": "x"}, "m.onnx", "a model in one file"),
        ({"m/1/w": "x"}, "m/2", "a version's folder"),
        ({"4711/1/w": "x", "m/1/w": "x"}, "", "looks like a repository"),
        *(
            ({"m/1/w": "x", "m/LATEST": "x"}, address, "a part of the model")
            for address in ("m/1/x", "m/canary", "m/LATEST", "m:canary", "m@canary")
        ),
    ],
)
def test_an_address_where_it_would_break_a_model_is_refused(store, tmp_path, there, address, words):
    store.put(there)
    with pytest.raises(BadRequest, match=words):
        modelshelf.publish(write(tmp_path / "new", {"w": "x"}), store.uri / address)
    assert read(store.uri) == dict.fromkeys(there, b"x")


def test_a_model_may_be_named_by_number_and_have_its_settings_first(store, tmp_path):
    store.put({"4710/1/w": "x", "4711/modelshelf.yaml": "format: onnx", "4711/README.md": "x"})
    assert modelshelf.publish(write(tmp_path / "new", {"a.onnx": "x"}), store.uri / "4711") == 1


@on_s3
@pytest.mark.parametrize("how", ["If-None-Match", "If-Match", "refuses"])
def test_a_store_without_conditional_writes_is_refused(store, publish, relay, sidecar, s3, how):
    def fault(request):
        if request.method == "PUT" and how == "refuses":
            return Answer(501, "NotImplemented")
        if request.method == "PUT" and how in request.headers:  # as if the store had ignored it
            s3.client.put_object(Bucket=store.name, Key=f"models/{request.key}", Body=request.body)
            return Answer(200, body=b"<Done/>")
        return None

    store.put({"m/1/w": "one"})
    relay.fault = fault
    with pytest.raises(UpstreamError, match="no conditional writes"):
        publish("two")
    listed = s3.client.list_objects_v2(Bucket=store.name)["Contents"]
    assert [item["Key"] for item in listed] == ["models/m/1/w"]


@pytest.mark.parametrize(
    ("status", "code", "is_a_race"),
    [
        (409, "BlobAlreadyExists", True),
        (412, "ConditionNotMet", True),
        (409, "BlobImmutableDueToPolicy", False),
        (409, "ContainerBeingDeleted", False),
        (412, "LeaseIdMissing", False),
    ],
)
def test_not_every_conflict_on_azure_is_another_publisher(monkeypatch, status, code, is_a_race):
    azure = Relay(None)
    azure.fault = lambda _: Answer(status, code, {"x-ms-error-code": code})
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(azure.url))
    store = open_store(parse_location("az://c/m"), None)
    try:
        for listed in None, File("LATEST", 2, "etag "):
            if is_a_race:
                assert not store.write_if("LATEST", b"2", listed)
            else:
                with pytest.raises(UpstreamError, match=f"{code}; .* leased or immutable"):
                    store.write_if("LATEST", b"2", listed)
    finally:
        azure.stop()


@on_s3
def test_a_write_whose_answer_is_lost_counts_once(store, publish, relay, sidecar):
    seen = set()

    def lose_first_answers(request, status, headers, body):
        write = request.key.rpartition("/")[2], request.body
        is_first = request.method == "PUT" and write not in seen
        seen.add(write)
        return (500, {"Content-Length": 0}, b"") if is_first else (status, headers, body)

    for word in "abc":
        publish(word)
    relay.amend = lose_first_answers
    seen.clear()

    assert (rollback(f"{store.uri}/m"), latest(sidecar)) == (2, "b")
    assert (publish("d") > 3, latest(sidecar)) == (True, "d")


@on_s3
@pytest.mark.parametrize("harm", ["denied", "file changed", "folder deleted"])
def test_an_upload_that_goes_wrong_is_never_served(store, publish, relay, sidecar, tmp_path, harm):
    def fault(request):
        if request.method == "PUT" and request.key == "m/2/w":
            if harm == "denied":
                return Answer(403, "AccessDenied")
            if harm == "file changed":
                write(tmp_path, {"trained1/w": "2"})
            else:
                store.delete("m/2/SHA256SUMS")
        return None

    publish("one")
    relay.fault = fault
    with pytest.raises((UpstreamError, InvalidModel), match=r"s3:PutObject|nothing was published"):
        publish("two")

    assert latest(sidecar) == "one"
    if harm != "folder deleted":
        assert "is being published" in sidecar.load("m", version=2).message
        assert (sidecar.status("m")["versions"], sidecar.error("m")["code"]) == ([1], None)
        assert "has not finished the version '2'" in run("check", store.uri).stdout
        with pytest.raises(ModelNotFound):
            promote(f"{store.uri}/m", 2)


def test_a_predictor_falls_back_only_to_what_has_been_the_latest(store, publish, sidecar, attach):
    publish("one")
    publish("trial", promote=False)
    publish("bad")
    rollback(store.uri / "m")
    publish("broken")

    assert attach(sidecar).predict("m", None) == b"one"


def test_the_number_that_a_label_names_is_not_given_again(store, publish):
    publish("one")
    promote(store.uri / "m", publish("trial", promote=False), "canary")
    shutil.rmtree(store.uri / "m/2")

    assert publish("another", promote=False) == 3


def test_with_a_ready_file(store, publish, serve, monkeypatch):
    monkeypatch.setenv("MODELSHELF_READY_FILE", "_SUCCESS")
    store.put({"m/1/w": "one", "m/1/_SUCCESS": "", "m/2/w": "half"})

    assert publish("trial", promote=False) == 3
    sidecar = serve("--models", store.uri)
    assert [sidecar.load("m", version=v).json["version"] for v in (None, 3)] == [1, 3]
    with pytest.raises(InvalidModel, match="_SUCCESS"):
        promote(store.uri / "m", 2)


def test_the_commands(store, tmp_path):
    folder, model = write(tmp_path / "new", {"w": "12345"}), store.uri / "m"

    assert run("publish", folder, model).stdout == "1\n"
    said = json.loads(run("publish", folder, model, "--no-promote", "--json").stdout)
    assert said == {"version": 2, "promoted": False, "files": 1, "bytes": 5}
    assert [run("promote", model, "v2").stdout, run("rollback", model).stdout] == ["2\n", "1\n"]
    for arguments, code in [
        (("promote", model, "3"), 3),
        (("promote", model, "2", "--label", "../x"), 2),
        (("promote", model, "2", "--label", "v3"), 2),
        (("rollback", store.uri / "other"), 3),
        (("publish", folder, "hf://org/repo"), 2),
        (("publish", folder, folder / "inside"), 2),
        (("publish", tmp_path / "nothing", model), 2),
    ]:
        done = run(*arguments)
        assert (done.returncode, done.stderr.count("\n")) == (code, 1), done.stderr


def test_a_terminal_shows_a_bar(store, tmp_path):
    folder, shown = write(tmp_path / "new", {"w": content(1, 3 * MiB)}), b""
    ours, theirs = pty.openpty()
    command, env = [COMMAND, "publish", folder, store.uri / "m"], {"TERM": "xterm", "COLUMNS": 300}
    with popen(command, environment(env), stdout=subprocess.DEVNULL, stderr=theirs):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(1 << 16):
                shown += piece

    assert b"3.0/3.0 MiB" in shown
