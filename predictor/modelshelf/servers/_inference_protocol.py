"""Tensors in the Open Inference Protocol, with its binary extension."""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

JSON_LENGTH = "Inference-Header-Content-Length"

DTYPES = {
    "BOOL": numpy.dtype(bool),
    "BYTES": numpy.dtype(object),
    **{
        f"{u}INT{bits}": numpy.dtype(f"{u}int{bits}".lower())
        for u in ("", "U")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": numpy.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")


def encode_request(inputs: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    packed = [_packed(array) for array in inputs.values()]
    described = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": DATATYPES[array.dtype],
            "parameters": {"binary_data_size": len(data)},
        }
        for (name, array), data in zip(inputs.items(), packed, strict=True)
    ]
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    return b"".join([head, *packed]), {JSON_LENGTH: str(len(head))}


def decode_response(body: bytes, headers: Mapping[str, str]) -> dict[str, Any]:
    at, outputs = int(headers.get(JSON_LENGTH, len(body))), {}
    for output in json.loads(body[:at])["outputs"]:
        dtype, size = (
            DTYPES[output["datatype"]],
            output.get("parameters", {}).get("binary_data_size"),
        )
        data, at = memoryview(body)[at : at + (size or 0)], at + (size or 0)
        if size is None:
            array = numpy.array(output["data"], dtype)
        elif dtype.kind == "O":
            array = numpy.array(list(_strings(data)), dtype)
        else:
            array = numpy.frombuffer(data, dtype).copy()  # so that it can be written to
        outputs[output["name"]] = array.reshape(output["shape"])
    return outputs


def _packed(array: Any) -> bytes:
    if array.dtype.kind != "O":
        return bytes(array.tobytes())
    return b"".join(_LENGTH.pack(len(item)) + item for item in array.flat)


def _strings(data: memoryview) -> Iterator[bytes]:
    while data:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        yield bytes(data[_LENGTH.size : end])
        data = data[end:]
