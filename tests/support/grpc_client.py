"""A small gRPC client, for the tests that need only Python.

It has the gateway's own message classes. tests/outside holds those to the real clients, and this
client to a real MLServer.
"""

import struct

import grpc
import numpy

from modelshelf.gateway._grpc import messages

from .requests import dtype_of, raw_bytes

SERVICE = "/inference.GRPCInferenceService"
FIELDS = {"BYTES": "object", "INT8": "int32", "INT16": "int32", "UINT8": "uint32"}


class GrpcClient:
    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def method(self, name):
        return self._channel.unary_unary(f"{SERVICE}/{name}")

    def infer(self, name, tensors, outputs=(), is_raw=False, metadata=(), **more):
        body = request_for(name, tensors, outputs, is_raw, **more)
        sent, self.last_call = self.method("ModelInfer").with_call(body, 60, metadata)
        answer = messages.parsed("InferResponse", sent)
        raws = answer.raw or [None] * len(answer.outputs)
        return {t.name: _array(t, raw) for t, raw in zip(answer.outputs, raws, strict=True)}


def request_for(name, tensors, outputs=(), is_raw=False, parameters=None, **more):
    """The tensors are as in JSON."""
    request = messages.new("InferRequest", name=name, parameters=_entries(parameters), **more)
    for output in outputs:
        request.outputs.add(name=output)
    for tensor in tensors:
        about = {key: tensor[key] for key in ("name", "datatype", "shape")}
        added = request.inputs.add(**about, parameters=_entries(tensor.get("parameters")))
        if is_raw:
            request.raw.append(raw_bytes(tensor))
        else:
            flat = numpy.array(tensor["data"], object).ravel()
            values = (value.encode() if isinstance(value, str) else value for value in flat)
            getattr(added.contents, _field(tensor["datatype"])).extend(values)
    return request.SerializeToString()


def _entries(parameters):
    kinds = {str: "text", int: "integer", bool: "flag", float: "real"}
    return [{"key": k, "value": {kinds[type(v)]: v}} for k, v in (parameters or {}).items()]


def _field(datatype):
    return FIELDS.get(datatype, dtype_of(datatype))


def _array(tensor, raw):
    values = getattr(tensor.contents, _field(tensor.datatype)) if raw is None else None
    if tensor.datatype == "BYTES":
        array = numpy.array([text.decode() for text in values or _texts(raw)], object)
    elif raw is None:
        array = numpy.array(values, dtype_of(tensor.datatype))
    else:
        array = numpy.frombuffer(raw, dtype_of(tensor.datatype))
    return array.reshape(tensor.shape)


def _texts(raw):
    while raw:
        end = 4 + struct.unpack_from("<I", raw)[0]
        yield raw[4:end]
        raw = raw[end:]
