"""What gRPC shares with HTTP. tests/outside has the real clients, and test_tables.py the values."""

import pytest

from support.gateway import LOADER
from support.helpers import MiB, until, write
from support.sidecar import run

pytestmark = pytest.mark.xdist_group("grpc")

GRPC = "--grpc-listen", "127.0.0.1:0"
WORDS = {f"{word}/1/w": word for word in ("echo", "fail", "wait", "nonsense")}


def tensor(data=(1,), datatype="INT64", **more):
    return {"name": "x", "datatype": datatype, "shape": [len(data)], "data": list(data)} | more


def connect(served):
    from support.grpc_client import GrpcClient

    return GrpcClient(served.grpc_address)


def refusal(call, *arguments, **options):
    import grpc

    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return f"{caught.value.code().name}: {caught.value.details()}"


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", WORDS)


def test_typed_tensors_and_each_kind_of_refusal(gateway, models):
    from support.grpc_client import messages, request_for

    served = gateway("--models", models, *LOADER, *GRPC)
    with connect(served) as client:
        for datatype, data in [("INT8", [-128]), ("UINT64", [2**64 - 1]), ("BYTES", ["é", ""])]:
            assert client.infer("echo", [tensor(data, datatype)])["output-0"].tolist() == data
        for name, tensors, said in [
            ("echo", [tensor([300], "INT8")], "INVALID_ARGUMENT: the input 'x' takes int8"),
            ("echo", [tensor(shape=[2])], "INVALID_ARGUMENT: the tensor 'x' has 1 values"),
            ("echo", [tensor(), tensor()], "INVALID_ARGUMENT: the tensor 'x' is given twice"),
            ("echo", [tensor(shape=[-1])], "INVALID_ARGUMENT: the tensor 'x' has a negative"),
            ("", [tensor()], "INVALID_ARGUMENT: no model is named"),
            ("é" * 100, [tensor()], "NOT_FOUND: there is no model"),
            ("nonsense", [tensor()], "FAILED_PRECONDITION: cannot load"),
            ("fail", [tensor()], "INTERNAL: 'fail' version 1 failed with ZeroDivisionError"),
        ]:
            assert refusal(client.infer, name, tensors).startswith(said)
        raw = request_for("echo", [tensor()], is_raw=True)
        (both := messages.parsed("InferRequest", raw)).inputs[0].contents.int64.append(2)
        assert "both contents and" in refusal(client.method("ModelInfer"), both.SerializeToString())
        assert "not of the Open" in refusal(client.method("ModelInfer"), b"\xff\xff")
        assert "RESOURCE_EXHAUSTED" in refusal(client.method("ModelInfer"), bytes(65 * MiB))
        assert "UNIMPLEMENTED" in refusal(client.method("ModelStreamInfer"), b"")

    counted = served.metrics()
    assert [counted[f"requests_total:{key}"] for key in ("200:echo", "400:echo", "404:")] == [
        3,
        5,
        1,
    ]


def test_the_token_the_request_id_and_the_log(gateway, models, tmp_path):
    token = write(tmp_path, {"token": "s3cret"}) / "token"
    served = gateway("--models", models, *LOADER, *GRPC, "--token-file", token, "--access-log")
    metadata = [
        ("authorization", "Bearer s3cret"),
        ("x-request-id", "r-1"),
        ("mm-model-id", "echo"),
    ]

    with connect(served) as client:
        assert client.method("ServerLive")(b"") == b"\x08\x01"
        assert refusal(client.infer, "echo", [tensor()]).startswith("UNAUTHENTICATED")
        client.infer("another", [tensor()], metadata=metadata)
        told = dict(client.last_call.trailing_metadata())

    assert told == {"modelshelf-version": "1", "x-request-id": "r-1"}
    assert "gRPC ModelInfer 401" in served.log
    assert "model='echo' version=1 loaded=yes request_id='r-1'" in served.log
    for address, cause in (served.grpc_address, "cannot listen"), ("0.0.0.0:0", "needs a token"):
        flags = (
            "--listen",
            "127.0.0.1:0",
            "--cache-dir",
            tmp_path / "other",
            "--grpc-listen",
            address,
        )
        said = run("gateway", "--models", models, *flags)
        assert (said.returncode, cause in said.stderr) == (2, True), said.stderr


def test_a_call_under_way_is_answered_through_a_stop(gateway, models, tmp_path, background):
    write(models, {"wait/1/w": "wait-for-each"})
    served = gateway("--models", models, *LOADER, *GRPC)
    with connect(served) as client:
        call = background(client.infer, "wait", [tensor([str(tmp_path)], "BYTES")])
        until((tmp_path / "begun").exists)
        served.process.terminate()
        until(lambda: "waiting for 1 requests" in served.log)
        assert refusal(client.infer, "echo", [tensor()]).startswith(("UNAVAILABLE", "CANCELLED"))
        (tmp_path / "go").touch()

        assert call.result()["output-0"].tolist() == ["done"]
    assert served.process.wait(20) == 0
