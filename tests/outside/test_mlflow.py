"""Folders that MLflow has saved, under the gateway and under mlflow.pyfunc."""

import json
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from support.gateway import Gateway
from support.helpers import read, write
from support.requests import arrays_in, assert_same
from support.sidecar import environment, run

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("mlflow"), pytest.mark.timeout(600)]

PROGRAM = Path(__file__).with_name("programs") / "mlflow_models.py"
TABLES = [
    "skops",
    "probabilities",
    "xgboost",
    "lightgbm",
    "catboost",
    "with-code",
    "python",
    "script",
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and for each model its requests with what pyfunc said to them."""
    folder = tmp_path_factory.mktemp("mlflow")
    subprocess.run(
        [sys.executable, PROGRAM],
        cwd=folder,
        env=environment({"PYTHONPATH": f"{PROGRAM.parents[2]}:."}),
        check=True,
    )
    return folder / "models", json.loads((folder / "answers.json").read_text())


@pytest.fixture(scope="module")
def served(saved, tmp_path_factory):
    gateway = Gateway(
        ("--models", saved[0], "--trust-code"), tmp_path_factory.mktemp("g") / "cache"
    )
    yield gateway.start()
    gateway.kill()


def invoke(served, name, body):
    headers = {"Content-Type": "text/csv" if isinstance(body, str) else "application/json"}
    reply = served.post(f"/invocations/{name}", body, headers)
    assert reply.status == 200, (body, reply.json)
    return reply.json["predictions"]


@pytest.mark.parametrize("name", [*TABLES, "torch", "embedder"])
def test_each_body_gets_pyfuncs_answer(served, saved, name):
    for body, own in saved[1][name]:
        if isinstance(own[0], dict):
            assert invoke(served, name, body) == own
        else:
            numpy.testing.assert_allclose(invoke(served, name, body), own, rtol=1e-5, atol=1e-6)


def test_onnx_and_transformers_answer_as_their_libraries_do_and_not_as_pyfunc(served, saved):
    [(body, own)] = saved[1]["onnx"]
    assert_same(invoke(served, "onnx", body), own["y"])  # pyfunc names a lone output.

    [(body, own)] = saved[1]["transformers"]
    assert invoke(served, "transformers", body) == [pytest.approx(row) for row in own]
    with_two = invoke(served, "transformers", body | {"params": {"top_k": 2}})
    assert [len(labels) for labels in with_two] == [2, 2]  # pyfunc keeps only the first.


def test_the_signature_gives_the_metadata_and_the_other_protocols_their_types(served, saved):
    about = served.get("/v2/models/probabilities").json
    types = {column["name"]: column["datatype"] for column in about["inputs"]}
    body, own = next(pair for pair in saved[1]["probabilities"] if "dataframe_records" in pair[0])
    rows = body["dataframe_records"]

    assert types == {"age": "FP32", "visits": "INT32", "zip": "BYTES", "since": "BYTES"}
    assert_same(served.predict("probabilities", rows).json["predictions"], own)
    tensors = (
        (name, kind, [len(rows)], [row[name] for row in rows]) for name, kind in types.items()
    )
    assert_same(arrays_in(served.infer("probabilities", *tensors))["output-0"], own)
    lacking = served.predict("python", [{"age": 1}])
    assert (lacking.status, "'visits'" in lacking.json["error"]) == (400, True)
    unknown = served.post("/invocations/python", body | {"params": {"scael": 2}})
    assert (unknown.status, "it takes scale" in unknown.json["message"]) == (400, True)


def test_two_models_with_one_module_name_do_not_mix(served, saved):
    for name in "python", "script", "with-code":
        files = read(saved[0] / name)
        files["code/helper.py"] = files["code/helper.py"].replace(b"= 1000", b"= 5000")
        write(saved[0] / f"other-{name}", files)
        body, _ = saved[1][name][0]

        answers = [invoke(served, model, body) for model in (name, f"other-{name}", name)]

        assert answers[0] == answers[2] != answers[1]


def test_its_saved_example_keeps_a_broken_version_from_serving(served, saved):
    files = read(saved[0] / "python")
    broken = files | {"code/helper.py": b"def offset():\n    return 1 / 0"}
    write(write(saved[0] / "churn/1", files).with_name("2") / "model", broken)

    reply = served.post("/v2/models/churn/versions/2/infer", {"inputs": []})

    assert (reply.status, "its example fails" in reply.json["error"]) == (422, True), reply.json
    assert invoke(served, "churn", saved[1]["python"][0][0]) == saved[1]["python"][0][1]


def test_what_needs_trust(gateway, saved):
    untrusting = gateway("--models", saved[0])
    findings = json.loads(run("check", saved[0], "--json").stdout)["findings"]
    warned = {found["model"] for found in findings if "--trust-code" in found["message"]}

    for name in TABLES:
        reply = untrusting.post(f"/invocations/{name}", saved[1][name][0][0])
        needs_trust = name in ("probabilities", "with-code", "python", "script")
        assert (reply.status, name in warned) == ((422, True) if needs_trust else (200, False)), (
            name
        )
