"""Triton's own client, with each call that the gateway serves."""

import sys

import numpy
from tritonclient import http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

client = http.InferenceServerClient(sys.argv[1])


def echo(array, binary_in, binary_out, **options):
    tensor = http.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=binary_in)
    asked = [http.InferRequestedOutput("y", binary_data=binary_out)]
    return client.infer("t/echo", [tensor], outputs=asked, **options).as_numpy("y")


def states():
    return [(entry["name"], entry.get("state")) for entry in client.get_model_repository_index()]


assert client.is_server_live()
assert client.is_server_ready()
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
assert [client.is_model_ready("t/add", v) for v in ("", "1", "3")] == [True, True, False]
assert not client.is_model_ready("t/none")

assert states() == [("t/add", None), ("t/echo", None)]
client.load_model("t/add")
assert states() == [("t/add", "READY"), ("t/echo", None)]
assert client.get_model_metadata("t/add")["versions"] == ["1", "2"]
client.unload_model("t/add")
assert states() == [("t/add", None), ("t/echo", None)]

for dtype in [bool, "float16", "float32", "float64", "uint8", "uint64", "int8", "int32", "int64"]:
    array = numpy.arange(6).reshape(2, 3).astype(dtype)
    for ways in [(True, True), (True, False), (False, True), (False, False)]:
        answer = echo(array, *ways)
        assert answer.dtype == array.dtype
        assert numpy.array_equal(answer, array)
texts = numpy.array([["é".encode(), b""], [b"a\0", b"b"]], object)
assert numpy.array_equal(echo(texts, True, True), texts)
assert echo(numpy.array([b"\xff"], object), True, True).tolist() == [b"\xff"]
large = numpy.arange(2_000_000, dtype=numpy.float32)
assert numpy.array_equal(echo(large, True, True, request_compression_algorithm="gzip"), large)

zero = http.InferInput("x", [1], "INT64").set_data_from_numpy(numpy.zeros(1, numpy.int64))
answer = client.infer("t/add", [zero], model_version="1", request_id="mine")
assert (answer.as_numpy("output-0").tolist(), answer.get_response()["id"]) == ([1], "mine")
try:
    client.infer("t/none", [zero])
except InferenceServerException as error:
    print(error)
