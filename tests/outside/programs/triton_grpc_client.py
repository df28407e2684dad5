"""Triton's own gRPC client, with each call that the gateway serves."""

import sys

import numpy
from tritonclient import grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

client = grpc.InferenceServerClient(sys.argv[1])


def infer(name, array, **options):
    tensor = grpc.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
    return client.infer(name, [tensor.set_data_from_numpy(array)], **options)


def states():
    return [(entry.name, entry.state) for entry in client.get_model_repository_index().models]


assert client.is_server_live()
assert client.is_server_ready()
assert client.get_server_metadata().name == "modelshelf"
assert [client.is_model_ready("t/add", v) for v in ("", "1", "3")] == [True, True, False]

client.load_model("t/add")
assert states() == [("t/add", "READY"), ("t/echo", "")]
assert client.get_model_metadata("t/add").versions == ["1", "2"]
client.unload_model("t/add")
assert states() == [("t/add", ""), ("t/echo", "")]

texts, large = numpy.array([["é".encode(), b""]], object), numpy.arange(3e6, dtype="float32")
kinds = bool, "float16", "float32", "float64", "uint8", "uint64", "int8", "int32", "int64"
for array in [texts, large, *(numpy.arange(6).reshape(2, 3).astype(kind) for kind in kinds)]:
    answer = infer("t/echo", array, compression_algorithm="gzip").as_numpy("output-0")
    assert answer.dtype == array.dtype
    assert numpy.array_equal(answer, array)

zero = numpy.zeros(1, numpy.int64)
answer = infer("", zero, model_version="old", request_id="mine", headers={"mm-vmodel-id": "t/add"})
assert answer.as_numpy("output-0").tolist() == [1]
assert (answer.get_response().id, answer.get_response().model_version) == ("mine", "1")
try:
    infer("t/none", zero)
except InferenceServerException as error:
    print(error)
