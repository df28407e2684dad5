"""Where MLflow's own client would find a version's files and a login, on a stand-in."""

import json
from urllib.parse import urlsplit

import pytest

from modelshelf import BadRequest, UpstreamError
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.sources.mlflow.artifacts import open_artifacts
from modelshelf_sidecar.sources.mlflow.registry import Registry
from modelshelf_sidecar.sources.mlflow.server import Server, registry_server, tracking_server
from modelshelf_sidecar.sources.retry import USUAL_RETRIES
from support.helpers import write

ARTIFACTS = {
    "0/run/artifacts/churn.onnx": b"alone",
    "0/run/artifacts/same/same": b"in a folder",
    "0/run/artifacts/encoder/notes.txt": b"logged beside it",
    "0/models/old/artifacts/w": b"old",
    "0/models/new/artifacts/w": b"new",
    "0/models/other/artifacts/w": b"other",
}
LOGGED = {"new": ("model", 2), "old": ("model", 1), "other": ("encoder", 3)}  # name and time


def answer_as_mlflow(request, source):
    route = urlsplit(request.target).path.removeprefix("/api/2.0/")
    if (file := route.removeprefix("mlflow-artifacts/artifacts/")) in ARTIFACTS:
        return 200, {}, ARTIFACTS[file]
    folder = f"{request.query.get('path')}/"
    inside = {p.removeprefix(folder): data for p, data in ARTIFACTS.items() if p.startswith(folder)}
    listed = [
        {"path": path.partition("/")[0], "is_dir": "/" in path, "file_size": len(data)}
        for path, data in inside.items()
    ]
    run = {
        "info": {"artifact_uri": "mlflow-artifacts:/0/run/artifacts"},
        "outputs": {"model_outputs": [{"model_id": each} for each in (*LOGGED, "deleted")]},
    }
    answers = {
        "mlflow-artifacts/artifacts": {"files": listed},
        "mlflow/registered-models/get": {"registered_model": {"name": "m"}},
        "mlflow/model-versions/search": {"model_versions": [{"name": "m", "version": "1"}]},
        "mlflow/model-versions/get-download-uri": {"artifact_uri": source},
        "mlflow/runs/get": {"run": run},
    }
    for each, (name, time) in LOGGED.items():
        info = {"artifact_uri": f"mlflow-artifacts:/0/models/{each}/artifacts", "name": name}
        info["creation_timestamp_ms"] = time
        answers[f"mlflow/logged-models/{each}"] = {"model": {"info": info}}
    answer = answers.get(route, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "No such."})
    status = 200 if route in answers else 404
    return status, {"Content-Type": "application/json"}, json.dumps(answer).encode()


@pytest.fixture
def server(site, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", site.url)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda: Server("MLFLOW_TRACKING_URI", USUAL_RETRIES)


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("runs:/run/model", {"w": b"new"}),
        ("runs:/run/encoder", {"w": b"other"}),
        ("runs:/run/encoder/notes.txt", {"notes.txt": b"logged beside it"}),
        ("runs:/run/churn.onnx", {"churn.onnx": b"alone"}),
        ("runs:/run/same", {"same": b"in a folder"}),
    ],
)
def test_what_a_runs_address_stands_for(site, server, source, files):
    site.answer = lambda request: answer_as_mlflow(request, source)
    registry_server.cache_clear()
    tracking_server.cache_clear()
    artifacts, listed = Registry(USUAL_RETRIES, open_source).contents("m", 1)

    assert {f.path: b"".join(map(bytes, artifacts.read(f, 0, f.size))) for f in listed} == files


def test_a_saved_login_is_sent_and_a_refusal_is_quoted(site, server, monkeypatch, tmp_path):
    site.answer = lambda request: answer_as_mlflow(request, "")
    saved = "[mlflow]\nmlflow_tracking_username = saved\nmlflow_tracking_password = p"
    write(tmp_path, {".mlflow/credentials": saved})
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "u")

    with pytest.raises(UpstreamError, match=r"404 RESOURCE_DOES_NOT_EXIST \(No such\)"):
        server().ask("mlflow/absent", dict)
    assert site.requests[0].headers["authorization"] == "Basic dTpw"

    write(tmp_path, {".mlflow/credentials": f"{saved}%secret"})
    with pytest.raises(BadRequest, match=r"write a % as %%$"):
        server()


@pytest.mark.parametrize(
    ("address", "account"),
    [
        ("wasbs://c@named.blob.core.windows.net/m", "named.blob.core.windows.net"),
        ("abfss://c@named.dfs.core.chinacloudapi.cn/m", "named.blob.core.chinacloudapi.cn"),
        ("wasbs://c@named.blob.core.windows.net.example/m", "usual.blob.core.windows.net"),
    ],
)
def test_on_azure_the_account_is_the_one_in_the_address(server, monkeypatch, address, account):
    """It makes no request."""
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "usual")
    opened = []
    open_artifacts(address, 0, server(), lambda location: opened.append(open_source(location)))

    assert opened[0].key == f"az://https://{account}/c/m"
