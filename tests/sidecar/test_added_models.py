import asyncio
import shutil
import threading

import pytest

from modelshelf import AsyncClient, BadRequest, Forbidden, ModelInUse, ModelNotFound
from modelshelf_sidecar.contract.allowed import parse_prefix
from modelshelf_sidecar.contract.locations import parse_location
from support.gateway import LOADER
from support.helpers import until, write
from support.sidecar import OFTEN, ask, run


def is_allowed(prefix, address):
    try:
        return parse_prefix(str(prefix)).covers(parse_location(str(address)))
    except BadRequest:
        return False


@pytest.mark.parametrize(
    ("prefix", "allowed", "refused"),
    [
        (
            "s3://b/team/",
            "s3://b/team S3://b//team/m/ s3://b/team/a..b",
            r"s3://b/team2/m s3://b/Team/m s3://B/team/m s3://b2/team/m s3://b s3://b/team/../m "
            r"s3://b/team/%2e%2e/m s3://b/team/..\m s3://b/team/..;/m s3://h:9/b/team/m "
            "gs://b/team/m",
        ),
        ("s3://h:9/b", "s3://http://H:9/b/m", "s3://https://h:9/b/m s3://h:90/b/m s3://b/m"),
        ("az://c/team", "az://c/team/m", r"az://c/team/x\..\..\m az://c/team/.../m"),
        (
            "https://h/files",
            "https://H:443/files/m.onnx?sig=1 https://h/files/a%20b.onnx",
            r"http://h/files/m https://h:8/files/m https://h.org/files/m https://h/files2/m "
            r"https://h@evil/files/m https://h/files/../m https://h/files/%2E%2e/m "
            "https://h/Files/m "
            r"https://h/files/..%2fm https://h/files/%252e%252e/m https://h/files/..\m "
            r"https://h/files/..;/m https://h/?/files/m https://h/m#/files/m",
        ),
        (
            "hf://org",
            "hf://org/m hf://org/m@v1",
            "hf://org2/m hf://Org/m hf://org/m@a/../../../x/y",
        ),
        ("hf://org/m", "hf://org/m@v1", "hf://org/m2"),
        ("models:/", "models:/m@champion models:/m/3", "/models/m models://other/m/3"),
        ("models:/m", "models:/m@champion", "models:/m2@champion models:/M/1 models:/@champion"),
    ],
)
def test_no_spelling_gets_past_a_prefix(prefix, allowed, refused):
    addresses = [*allowed.split(), *refused.split()]
    assert [address for address in addresses if is_allowed(prefix, address)] == allowed.split()


def test_a_local_path_counts_by_where_it_leads(tmp_path):
    write(tmp_path, {"team/m/w": "w", "team2/m/w": "w"})
    (tmp_path / "team/out").symlink_to(tmp_path / "team2")
    inside = [f"{tmp_path}/team/m", f"file://{tmp_path}/team/new/"]
    outside = [f"{tmp_path}/{path}" for path in ("team2/m", "team/../team2", "team/out/m", "Team")]
    outside.append(f"file://{tmp_path}/team/%2e%2e/team2")

    assert [path for path in inside + outside if is_allowed(tmp_path / "team", path)] == inside


def test_without_a_prefix_nothing_is_taken(sidecar, bucket):
    with pytest.raises(Forbidden, match="--allow-source"):
        sidecar.client.add("m", f"{bucket.uri}/m")


def test_an_added_model_is_followed_kept_and_removed(serve, repository, attach):
    repository.put({"team/a/1/w": "one"})
    sidecar = serve("--allow-source", f"{repository.uri}/team", *OFTEN)
    predictor = attach(sidecar)

    def say(*arguments):
        return run(*arguments, "--sidecar", sidecar.url)

    assert sidecar.load("m").status == 404
    assert say("add", f"m={repository.uri}/team/a").stdout == "added m\n"
    assert say("add", f"n={repository.uri}/teams/a").returncode == 9
    assert predictor.predict("m", None) == b"one"
    sidecar.client.pin("m")
    repository.put({"team/a/2/w": "two"})
    until(lambda: predictor.predict("m", None) == b"two")

    sidecar.crash_and_restart()
    assert sidecar.load("m").json["version"] == 2
    shutil.rmtree(sidecar.cache / "holds")
    until(lambda: len(list(sidecar.cache.glob("holds/*"))) == 2)

    assert say("remove", "m").stdout == "removed m\n"
    until(lambda: not predictor.stats()["loaded"])
    with pytest.raises(ModelNotFound):
        predictor.predict("m", None)
    until(lambda: not any(sidecar.cache.glob("snapshots/*")))
    assert (sidecar.client.models(), sidecar.restart().load("m").status) == ([], 404)
    assert say("remove", "m").stdout.startswith("nothing to remove")


def test_a_new_address_takes_over_with_no_failed_request(serve, bucket, attach, background):
    bucket.put({"m/5/w": "usual", "a/1/w": "first", "b/1/w": "second", "c/w": "w"})
    flags = "--models", bucket.uri, "--model", f"fixed={bucket.uri}/c"
    sidecar, stop = serve(*flags, "--allow-source", bucket.uri), threading.Event()
    predictor = attach(sidecar)

    def call():
        while not stop.wait(0.002):
            predictor.predict("m", None)

    caller = background(call)
    for folder, word in ("a", b"first"), ("b", b"second"):
        asyncio.run(AsyncClient(sidecar.url).add("m", f"{bucket.uri}/{folder}"))
        until(lambda word=word: predictor.predict("m", None) == word)
    assert (sidecar.restart().path("m") / "w").read_text() == "second"
    sidecar.client.remove("m")
    until(lambda: predictor.predict("m", None) == b"usual")
    stop.set()
    caller.result()
    for change in sidecar.client.remove, lambda name: sidecar.client.add(name, f"{bucket.uri}/a"):
        with pytest.raises(ModelInUse, match="settings"):
            change("fixed")


@pytest.mark.parametrize("depth", [1, 2])
def test_a_predictor_follows_a_correction_and_lets_go_whatever_the_repository_says(
    serve, bucket, attach, tmp_path, depth
):
    bucket.put({"a/1/w": "first", "b/1/w": "second"})
    flags = "--models", tmp_path / "empty", "--name-depth", depth
    sidecar = serve(*flags, "--allow-source", bucket.uri)
    sidecar.client.add("m", f"{bucket.uri}/a")
    (predictor := attach(sidecar)).load("m")
    until(lambda: sidecar.status("m")["predictors"])

    sidecar.client.add("m", f"{bucket.uri}/mistyped")
    until(lambda: sidecar.status("m")["predictors"][0]["error"])
    sidecar.client.add("m", f"{bucket.uri}/b")
    until(lambda: predictor.predict("m", None) == b"second")
    sidecar.client.remove("m")
    until(lambda: not predictor.stats()["loaded"])


def test_a_fetch_from_the_old_address_does_not_win(serve, bucket, relay, background):
    bucket.put({"a/1/w": "first", "b/1/w": "second"})
    sidecar, gate = serve("--allow-source", bucket.uri), relay.gate_reads("a/")
    sidecar.client.add("m", f"{bucket.uri}/a")
    load = background(sidecar.path, "m")
    gate.wait()

    sidecar.client.add("m", f"{bucket.uri}/b")
    gate.open()

    assert (load.result() / "w").read_text() == "second"


def test_what_is_no_longer_allowed_is_left_out_and_not_lost(serve, bucket):
    bucket.put({"a/1/w": "w"})
    sidecar = serve("--allow-source", bucket.uri)
    sidecar.client.add("m", f"{bucket.uri}/a")
    sidecar.flags = ["--allow-source", f"{bucket.uri}/b"]

    assert sidecar.restart().load("m").status == 404
    assert "'m' is left out" in sidecar.log
    assert sidecar.restart("--allow-source", bucket.uri).load("m").status == 200


def test_through_the_gateway(gateway, bucket):
    bucket.put({"a/1/w": "10"})
    served = gateway("--allow-source", bucket.uri, *LOADER)

    def send(method, body=None):
        return ask(served.port, method, "/v1/models/m/source", body).status

    assert [send("PUT", {"uri": "s3://other/a"}), send("PUT", {"url": "x"})] == [403, 400]
    assert send("PUT", {"uri": f"{bucket.uri}/a"}) == 200
    assert served.predict("m", [1]).json == {"predictions": [11]}
    assert send("DELETE") == 200
    until(lambda: served.predict("m", [1]).status == 404)
