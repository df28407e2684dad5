"""KServe's own gRPC client, with typed and raw tensors and its form of the repository's calls."""

import asyncio
import sys

import grpc
import numpy
from kserve import InferenceGRPCClient, InferInput, InferRequest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub


async def main(address):
    client = InferenceGRPCClient(address, retries=0)
    assert await client.is_server_live()
    assert await client.is_server_ready()
    assert await client.is_model_ready("t/add")

    for datatype, data in [("FP32", [0.5, 2]), ("INT64", [-1, 2**40]), ("BOOL", [True, False])]:
        typed, raw = InferInput("x", [2], datatype, data), InferInput("x", [2], datatype)
        raw.set_data_from_numpy(typed.as_numpy())
        for tensor in typed, raw:
            answer = await client.infer(InferRequest("t/echo", [tensor], request_id="mine"))
            assert (answer.outputs[0].as_numpy().tolist(), answer.id) == (data, "mine")
            assert answer.outputs[0].datatype == datatype
    words = InferInput("x", [1], "BYTES")
    words.set_data_from_numpy(numpy.array(["é".encode()], object))
    answer = await client.infer(InferRequest("t/echo", [words]))
    assert answer.outputs[0].as_numpy().tolist() in (["é"], ["é".encode()])

    stub = GRPCInferenceServiceStub(grpc.insecure_channel(address))
    assert stub.RepositoryModelLoad(
        messages.RepositoryModelLoadRequest(model_name="t/add")
    ).isLoaded
    unload = messages.RepositoryModelUnloadRequest(model_name="t/add")
    assert stub.RepositoryModelUnload(unload).isUnloaded
    try:
        await client.infer(InferRequest("t/none", [words]))
    except grpc.RpcError as error:
        print(error.code(), error.details())


asyncio.run(main(sys.argv[1]))
