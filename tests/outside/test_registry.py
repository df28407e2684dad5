"""MLflow's registry as a source, on a real server."""

import base64
import re
import ssl
import subprocess
import threading
import uuid
from pathlib import Path

import pytest
import trustme

from support.helpers import MiB, content, read, until, write
from support.quick import QUICK
from support.registry import Registry
from support.relay import CUT, Answer, Relay
from support.sidecar import OFTEN, environment, run

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("registry"), pytest.mark.timeout(600)]

FILES = {"w": b"one", "in/ner/größe +1&.bin": content(1, 5 * MiB), "empty": b""}


@pytest.fixture(scope="module")
def registry(pytestconfig, tmp_path_factory):
    """With files on its own disk."""
    yield (server := Registry(pytestconfig.option.mlflow, tmp_path_factory.mktemp("registry")))
    server.stop()


@pytest.fixture
def proxy(registry, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (relay := Relay(registry.port)).url)
    yield relay
    relay.stop()


@pytest.fixture
def name():
    return f"m-{uuid.uuid4().hex[:8]}"


def word(sidecar, name, **body):
    return (sidecar.path(name, **body) / "w").read_text()


def test_a_gateway_follows_the_champion_of_a_training_script(
    registry, proxy, gateway, name, pytestconfig, background, tmp_path
):
    def train(label):
        python = Path(pytestconfig.option.mlflow, "bin/python")
        command = [python, Path(__file__).parent / "programs/mlflow_training.py", name, label]
        subprocess.run(command, env=environment({}), cwd=tmp_path, check=True)

    def answer():
        reply = served.predict(name, [[0]])
        return reply.json["predictions"][0], reply.headers["Modelshelf-Version"]

    def call():
        return {answer() for _ in iter(lambda: stop.wait(0.05), True)}

    page = (Path(__file__).parents[2] / "docs/mlflow.md").read_text()
    flags = re.search(r"^modelshelf gateway (.*)", page, re.M)[1].replace("'", "").split()
    train("stays")
    served, stop = gateway(*flags, *OFTEN), threading.Event()
    assert answer() == ("stays", "1")
    caller = background(call)
    train("leaves")
    until(lambda: answer() == ("leaves", "2"))
    registry.alias(name, "champion", 1)
    until(lambda: answer() == ("stays", "1"))
    stop.set()
    assert caller.result() <= {("stays", "1"), ("leaves", "2")}


def test_each_kind_of_address_and_label(registry, proxy, serve, name):
    name += """ it's "a"@b.c%"""
    for number in "1234":
        registry.add(name, number)
    for alias, version in {"Champion": 2, "1": 4, "Blue": 1, "blue": 2, "staging": 4}.items():
        registry.alias(name, alias, version)
    stage = {"stage": "Production", "archive_existing_versions": False}
    registry.call("POST", "model-versions/transition-stage", name=name, version="3", **stage)
    ends = {"a": "@champion", "b": "/1", "c": "/Latest/", "d": "/Production", "e": "@no", "f": "/9"}
    ends |= {"g": "@Blue", "h": "@1", "i": "/Staging"}
    sidecar = serve(*(f"--model={key}=models:/{name}{end}" for key, end in ends.items()))

    assert [word(sidecar, key) for key in "abcdgh"] == ["2", "1", "4", "3", "1", "4"]
    assert "the stage staging names no version" in sidecar.load("i").message
    assert [word(sidecar, "b", version=v) for v in ("champion", "production", 4)] == ["2", "3", "4"]
    assert "the alias no names no version" in sidecar.load("e").message
    assert "the number 9 names no version" in sidecar.load("f").message
    assert sidecar.load("a", version="other").refusal == (404, "not_found")
    assert (
        "the alias champion holds it below version 4"
        in run("status", "a", "--sidecar", sidecar.url).stdout
    )
    assert len([r for r in proxy.requests if r.target.endswith("/w")]) == 4
    checked = run("check", f"models:/{name}@champion")
    assert (checked.returncode, "one model" in checked.stdout) == (0, True), checked.stdout


def test_a_name_that_mlflow_forbids_is_not_found(registry, proxy, serve, name):
    registry.add(name, "1")
    registry.alias(name, "champion", 1)
    sidecar = serve("--models", "models:/@champion")

    assert sidecar.load(f"{name}:x").refusal == (404, "not_found")
    assert run("pull", f"{name}:champion", "--sidecar", sidecar.url).returncode == 0


@pytest.mark.parametrize("place", ["proxy", "bucket", "path", "run", "logged", "copy"])
def test_files_come_from_where_the_registry_says(registry, proxy, serve, s3, name, tmp_path, place):
    if place == "bucket":
        (bucket := s3.bucket()).put({f"x/{file}": data for file, data in FILES.items()})
        source = f"{bucket.uri}/x"
    elif place == "path":
        home = str(tmp_path / "runs")
        made = registry.call("POST", "experiments/create", name=name, artifact_location=home)
        info = registry.call("POST", "runs/create", **made)["run"]["info"]
        source = str(write(f"{info['artifact_uri']}/model", FILES))
    else:
        source = registry.upload(FILES)
    if place == "run":
        source = f"runs:/{source.split('/')[2]}/model"
    if place == "logged":  # The run has no such folder, but has logged a model of that name.
        run_id = source.split("/")[2]
        about = {"experiment_id": "0", "name": "logged", "source_run_id": run_id}
        info = registry.call("POST", "logged-models", **about)["model"]["info"]
        outputs = [{"model_id": info["model_id"], "step": 0}]
        registry.call("POST", "runs/outputs", run_id=run_id, models=outputs)
        registry.upload(FILES, info["artifact_uri"].partition(":/")[2])
        source = f"runs:/{run_id}/logged"
    if place == "copy":
        source = f"models:/{name}-first/{registry.register(f'{name}-first', source)}"
    registry.register(name, source, "champion")
    flags = "--models", "models:/@champion", "--ready-file", "_SUCCESS"
    sidecar = serve(*flags, env={"MLFLOW_S3_ENDPOINT_URL": s3.url})

    assert read(sidecar.path(name)) == FILES
    assert bool(sidecar.checked(name)) == (place == "bucket")
    assert sidecar.restart().ask("POST", "/v1/verify").json["damaged"] == []
    assert sidecar.client.refresh(name)["changed"] is False


def test_a_version_that_is_one_file_behind_the_proxy(registry, proxy, serve, name):
    registry.register(name, f"{registry.upload({'w': b'one', 'beside': b'no'})}/w")

    assert read(serve("--models", "models:/").path(name)) == {"w": b"one"}


@pytest.mark.parametrize("only_signed", ["false", "true"])
def test_through_a_proxy_in_front_of_minio(pytestconfig, s3, serve, tmp_path, only_signed):
    bucket = s3.bucket()
    env = {"MLFLOW_S3_ENDPOINT_URL": s3.url, "MLFLOW_ARTIFACTS_PRESIGNED_ONLY": only_signed}
    flags = "--artifacts-destination", bucket.uri
    server = Registry(pytestconfig.option.mlflow, tmp_path, *flags, env=env)
    try:
        source = f"{server.new_run()}/model"
        bucket.put({f"{source.partition(':/')[2]}/{file}": data for file, data in FILES.items()})
        server.register("m", source)
        no_keys = {"MLFLOW_TRACKING_URI": server.url, "AWS_SECRET_ACCESS_KEY": "wrong"}
        assert read(serve("--models", "models:/", env=no_keys).path("m")) == FILES
    finally:
        server.stop()


@pytest.mark.parametrize("fault", [Answer(503), Answer(403), Answer(404), Answer(200), CUT])
def test_what_is_cached_serves_while_the_registry_is_down(registry, proxy, serve, name, fault):
    registry.add(name, "one", "champion")
    registry.add(name, "two", "canary")
    sidecar = serve("--models", "models:/@champion", *OFTEN, wrapper=QUICK)
    assert [word(sidecar, name), word(sidecar, name, version="canary")] == ["one", "two"]
    proxy.fault = lambda _: fault

    sidecar.crash_and_restart().let_poll(3)

    assert [word(sidecar, name), word(sidecar, name, version="canary")] == ["one", "two"]
    assert sidecar.error(name)["code"].startswith("upstream")


def test_deletions_and_a_model_that_is_made_again(registry, proxy, serve, name):
    registry.add(f"{name}-other", "w")
    registry.add(name, "one", "champion")
    sidecar = serve("--models", "models:/@champion", *OFTEN)
    word(sidecar, name)

    registry.call("DELETE", "registered-models/alias", name=name, alias="champion")
    until(lambda: "names no version" in sidecar.error(name)["message"])
    registry.register(name, registry.upload({}), "champion")
    until(lambda: "has no files" in sidecar.error(name)["message"])
    sidecar.let_poll(3)
    assert word(sidecar, name) == "one"

    registry.call("DELETE", "registered-models/delete", name=name)
    until(lambda: sidecar.load(name).status == 404)
    registry.add(name, "new", "champion")
    sidecar.client.refresh(name)
    assert word(sidecar, name) == "new"


def test_one_search_finds_the_changes_of_many_models(registry, proxy, serve, name):
    names, sources = [f"{name}-{n}" for n in range(30)], [registry.upload({"w": w}) for w in "12"]
    for each in names:
        registry.register(each, sources[0], "champion")
        registry.register(each, sources[1])
    sidecar = serve("--models", "models:/@champion", "--refresh-interval", "300ms")
    assert {word(sidecar, each) for each in names} == {"1"}
    sidecar.let_poll(2 * len(names))
    proxy.requests.clear()

    sidecar.let_poll(3 * len(names))
    assert {r.target.rpartition("mlflow/")[2] for r in proxy.requests} == {
        "registered-models/search?max_results=1000"
    }
    for each in names:
        registry.alias(each, "champion", 2)
    until(lambda: {word(sidecar, each) for each in names} == {"2"})
    assert not [r for r in proxy.requests if "registered-models/get" in r.target]


def test_mlflows_own_variables(registry, serve, name, tmp_path):
    """The real server has no login or TLS here, so a relay in front of it asks for both."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    registry.add(name, "one")
    front = Relay(registry.port, tls)
    usual = {"URI": front.url, "CLIENT_CERT_PATH": tmp_path / "own", "TOKEN": "secret\n"}
    login = {"USERNAME": "ü", "PASSWORD": "p:w", "INSECURE_TLS": "True"}
    try:
        for more, sent in [
            ({"SERVER_CERT_PATH": tmp_path / "ca"}, "Bearer secret"),
            (login, f"Basic {base64.b64encode('ü:p:w'.encode()).decode()}"),
            ({}, None),
        ]:
            front.requests.clear()
            env = {f"MLFLOW_TRACKING_{key}": value for key, value in (usual | more).items()}
            sidecar = serve("--models", "models:/", env=env)
            assert sidecar.load(name).status == (200 if sent else 502)
            headers = ({k.lower(): v for k, v in r.headers.items()} for r in front.requests)
            assert {each["authorization"] for each in headers} == {sent} - {None}
    finally:
        front.stop()
    for address in None, "sqlite:///mlflow.db", "databricks":
        said = run("serve", "--models", "models:/", env={"MLFLOW_TRACKING_URI": address})
        assert (said.returncode, "set MLFLOW_TRACKING_URI" in said.stderr) == (2, True)
