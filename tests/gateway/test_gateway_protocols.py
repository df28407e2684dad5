"""The gateway's three protocols, on real models. test_gateway_clients.py has the real clients."""

import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from support.gateway import LOADER, Gateway
from support.helpers import write
from support.models import network, place, save_exported, save_onnx, trained
from support.servers import handler_model, under

pytestmark = pytest.mark.xdist_group("torch")

WEIGHTS = numpy.arange(8.0).reshape(4, 2)
ROWS = [[0.0, 0.5, 1.0, 1.5], [1.0, 1.0, 2.0, 3.0]]
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder, and what each model says to ROWS."""
    import joblib
    import torch
    from sklearn.linear_model import LinearRegression

    class Two(torch.nn.Module):
        def forward(self, a, b):
            return {"sum": a + b, "difference": a - b}

    folder, (regression, _) = tmp_path_factory.mktemp("models"), trained(LinearRegression())
    save_onnx(folder / "onnx/1/model.onnx", WEIGHTS * 0)
    save_onnx(folder / "onnx/2/model.onnx", WEIGHTS)
    save_exported(network(), folder / "exported/1/model.pt2")
    torch.jit.trace(network(), torch.ones(2, 4)).save(place(folder / "script/1/model.pt"))
    torch.jit.trace(Two(), (torch.ones(1),) * 2, strict=False).save(place(folder / "two/model.pt"))
    joblib.dump(regression, place(folder / "sklearn/1/model.joblib"))
    handler = "def handle(data, _): return data and [repr(data[0]['body'])]"
    write(folder, under("handler/1", handler_model(handler)))
    by_torch = network()(torch.tensor(ROWS)).detach().numpy()
    answers = {"onnx": ROWS @ WEIGHTS, "sklearn": regression.predict(ROWS)}
    return folder, answers | {"exported": by_torch, "script": by_torch}


def started(tmp_path_factory, *flags):
    gateway = Gateway(flags, tmp_path_factory.mktemp("gateway") / "cache").start()
    yield gateway
    gateway.kill()


@pytest.fixture(scope="module")
def real(tmp_path_factory, models):
    yield from started(tmp_path_factory, "--models", models[0], "--trust-code")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    files = {"t/echo/w": "echo", "t/fail/w": "fail", "t/broken/w": "?"}
    files |= {f"t/{word}/w": word for word in ("exit", "slip", "shout")}
    folder = write(tmp_path_factory.mktemp("own"), files)
    yield from started(tmp_path_factory, "--models", folder, "--name-depth", "2", *LOADER)


@pytest.mark.parametrize("name", ["onnx", "exported", "script", "sklearn"])
def test_every_protocol_gives_the_models_own_answer(real, models, name):
    expected = pytest.approx(models[1][name], abs=1e-5)

    [output] = real.infer(name, ("x", "FP32", [2, 4], ROWS)).json["outputs"]
    answers = [
        numpy.reshape(output["data"], output["shape"]),
        real.predict(name, ROWS).json["predictions"],
        real.post(f"/v1/models/{name}:predict", {"inputs": ROWS}).json["outputs"],
        real.post(f"/predictions/{name}", json.dumps(ROWS)).json,
    ]

    assert all(numpy.array(answer) == expected for answer in answers)


@pytest.mark.parametrize("name", ["onnx", "exported", "script", "sklearn"])
def test_a_wrong_shape_or_type_is_told_what_was_expected(real, name):
    wanted = {"script": "4x8", "sklearn": "expecting 4"}.get(name, "FP32 of the shape [-1, 4]")
    for reply in (
        real.infer(name, ("x", "FP32", [1, 3], [1, 2, 3])),
        real.predict(name, [[1, 2, 3]]),
    ):
        assert (reply.status, wanted in reply.json["error"]) == (400, True), reply.json
    for wrong in [["a", "b", "c", "d"]], [[1, 2], [3]], None, [{"unknown": 1}], [[[[{}]]]]:
        assert real.predict(name, wrong).status == 400, wrong
    assert real.infer(name, ("x", "BYTES", [1, 4], list("abcd"))).status == 400
    assert "Traceback" not in real.log


def test_metadata_and_versions(real):
    assert real.get("/v2/models/onnx").json == {
        "name": "onnx",
        "versions": ["1", "2"],
        "platform": "modelshelf",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 2]}],
    }
    assert real.infer("onnx/versions/1", ("x", "FP32", [1, 4], ROWS[1]), id="7").json == {
        "model_name": "onnx",
        "model_version": "1",
        "id": "7",
        "outputs": [{"name": "y", "shape": [1, 2], "datatype": "FP32", "data": [0, 0]}],
    }
    assert real.predict("onnx/versions/1", ROWS).json == {"predictions": [[0, 0]] * 2}
    assert real.post("/predictions/onnx/1", json.dumps(ROWS)).json == [[0, 0]] * 2
    states = real.get("/v1/models/onnx").json["model_version_status"]
    assert [(s["version"], s["state"]) for s in states] == [("2", "AVAILABLE"), ("1", "AVAILABLE")]
    absent = "/v2/models/none", "/v2/models/onnx/versions/3/ready", "/v1/models/none", "/v3"
    assert [real.get(target).status for target in absent] == [404] * 4
    assert "/config is not served" in real.get("/v2/models/onnx/config").json["error"]
    assert real.get("/v2/models/onnx/infer").headers["Allow"] == "POST"


def test_several_inputs_and_outputs(real):
    def outputs(*names, **more):
        reply = real.infer(
            "two", (names[0], "FP32", [1], [5]), (names[1], "FP32", [1], [2]), **more
        )
        return {output["name"]: output["data"] for output in reply.json["outputs"]}

    assert outputs("a", "b") == {"sum": [7], "difference": [3]}
    assert outputs("INPUT__1", "INPUT__0", outputs=[{"name": "difference"}]) == {"difference": [-3]}
    rows = [{"a": 5, "b": 2}, {"a": 1, "b": 1}]
    by_row = [{"sum": 7, "difference": 3}, {"sum": 2, "difference": 0}]
    assert real.predict("two", rows).json == {"predictions": by_row}
    unknown = real.infer("onnx", ("x", "FP32", [1, 4], ROWS[0]), outputs=[{"name": "z"}])
    assert unknown.json == {"error": "the model has no output 'z': it gives ['y']"}


@pytest.mark.not_forked  # So the gateway imports three libraries at once, as the requests come.
def test_batching_changes_no_answer(gateway, models):
    flags = "--max-batch-size", "8", "--max-batch-delay", "50ms", "--trust-code"
    batching = gateway("--models", models[0], *flags)

    def ask(number):
        name, row = ("onnx", "script", "sklearn")[number % 3], number % 2
        if number == 7:
            return batching.predict(name, [[1, 2, 3]]).status == 400
        answer = numpy.array(batching.predict(name, [ROWS[row]]).json["predictions"])
        return answer == pytest.approx(models[1][name][row : row + 1], abs=1e-5)

    with ThreadPoolExecutor(24) as threads:
        assert all(threads.map(ask, range(48)))


def test_what_a_torchserve_client_sends(real, own):
    form = b'--b\r\nContent-Disposition: form-data; name="data"\r\n\r\n\xff\r\n\0\r\n--b--\r\n'
    for body, kind, to_a_handler, to_others in [
        (b'{"a": 1}', "application/json; charset=utf-8", "{'a': 1}", {"a": 1}),
        (b"[1]", "application/x-www-form-urlencoded", "b'[1]'", [1]),
        (b"data=a+b%21", "application/x-www-form-urlencoded", "b'a b!'", b"a b!"),
        (b"[1]", "Text/Plain", "'[1]'", b"[1]"),
        (form, "multipart/form-data; boundary=b", repr(b"\xff\r\n\0"), b"\xff\r\n\0"),
    ]:
        headers = {"Content-Type": kind}
        assert real.post("/predictions/handler", body, headers).json.decode() == to_a_handler
        assert own.post("/predictions/t%2Fecho", body, headers).json == to_others
    assert real.post("/predictions/none").json.items() >= {"code": 404}.items()
    assert real.get("/ping").json == {"status": "Healthy"}


def test_bytes_and_numbers_that_json_lacks(own):
    answer = own.predict("t/echo", [{"b64": "/wA="}, math.inf]).json
    assert answer == {"predictions": [{"b64": "/wA="}, math.inf]}
    assert own.predict("t/shout", ["a", "b"]).json == {"predictions": ["A", "B"]}
    assert own.infer("t/echo", ("x", "UINT64", [2], [2**64 - 1, 1])).json["outputs"][0]["data"] == [
        2**64 - 1,
        1,
    ]
    assert own.post("/v1/models/t%2Fecho:predict", b'\xef\xbb\xbf{"inputs": 1}\r\n').status == 200


def test_requests_that_break_the_protocol_are_told_how(own):
    def binary(datatype, shape, data, size=None):
        size = {"binary_data_size": len(data) if size is None else size}
        tensor = {"name": "x", "datatype": datatype, "shape": shape, "parameters": size}
        head = json.dumps({"inputs": [tensor]}).encode()
        return own.post("/v2/models/t/echo/infer", head + data, {LENGTH: str(len(head))})

    twice = [("x", "FP32", [1], [1])] * 2
    for reply, cause in [
        (own.infer("t/echo"), "no inputs"),
        (own.infer("t/echo", *twice), "given twice"),
        (own.infer("t/echo", ("x", "FLOAT", [1], [1])), "use one of"),
        (own.infer("t/echo", ("x", "FP32", [3], [1, 2])), "has 2 values"),
        (own.infer("t/echo", ("x", "FP32", [-1], [1])), "$.inputs[0].shape"),
        (own.infer("t/echo", ("x", "FP32", [1], None)), "has no data"),
        (own.infer("t/echo", ("x", "INT8", [1], [300])), "cannot hold"),
        (own.infer("t/echo", ("x", "INT64", [1], [0.5])), "cannot hold"),
        (own.infer("t/echo", ("x", "BYTES", [1], [5])), "cannot hold"),
        (own.infer("t/echo", ("x", "BYTES", [10**9, 10**9, 0], [])), "send fewer"),
        (binary("FP32", [2], bytes(4)), "takes 8"),
        (binary("FP32", [1], bytes(4), size=8), "4 bytes left"),
        (binary("FP32", [1], bytes(6), size=4), "2 bytes follow"),
        (binary("BYTES", [1], struct.pack("<I", 9) + b"a"), "cut short"),
        (binary("BYTES", [1], struct.pack("<I", 1) + b"\xff"), "ask for it as binary_data"),
        (own.post("/v2/models/t/echo/infer", "{}", {LENGTH: "3"}), "at most 2"),
        (own.post("/v2/models/t/echo/infer", "[" * 100_000), "not valid JSON"),
        (own.post("/v1/models/t/echo:predict", b"\xff"), "not valid JSON"),
        (own.post("/v1/models/t/echo:predict", {"instances": [], "inputs": []}), "either"),
        (own.post("/v1/models/t/echo:predict", {"inputs": 1, "signature_name": "s"}), "method 's'"),
        (own.predict("t/echo", "Ada"), "must be a list"),
        (
            own.infer(
                "t/echo", twice[0], outputs=[{"name": "y", "parameters": {"classification": 1}}]
            ),
            "scores",
        ),
        (own.predict("t/.hidden", [1]), "not a model name"),
        (own.predict("t/echo/versions/1.0", [1]), "not a version"),
    ]:
        assert (reply.status, cause in reply.json["error"]) == (400, True), reply.json


def test_a_fault_of_the_models_is_not_the_callers(own):
    failed, broken = own.predict("t/fail", [1]), own.predict("t/broken", [1])

    assert (failed.status, broken.status) == (500, 422)
    assert failed.json == {
        "error": "'t/fail' version 1 failed with ZeroDivisionError: division by zero"
    }
    assert "loaders.py" in own.log
    assert [own.predict(name, [1]).status for name in ("t/exit", "t/slip", "t/echo")] == [
        500,
        500,
        200,
    ]
