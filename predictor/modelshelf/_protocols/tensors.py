"""Tensors in the Open Inference Protocol, with its binary extension, in both directions."""

import json
import math
import struct
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import msgspec
import numpy

from modelshelf_sidecar.contract.errors import BadRequest

from .arrays import cast
from .signature import Spec

JSON_LENGTH = "Inference-Header-Content-Length"
MAX_RANK = 32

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
_Length = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class _Parameters(msgspec.Struct):
    binary_data_size: _Length | None = None
    content_type: Any = None


class Tensor(msgspec.Struct):
    name: str
    shape: Annotated[list[_Length], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    data: Any = None
    parameters: _Parameters | None = None


def split(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the binary tensors behind it. `json_length` is that header's value."""
    length = str(len(body)) if json_length is None else json_length
    if not (length.isdecimal() and len(length) < 12 and int(length) <= len(body)):
        raise BadRequest(f"{JSON_LENGTH} must be the JSON's length, which is at most {len(body)}")
    return body[: int(length)], memoryview(body)[int(length) :]


def decode(tensors: list[Tensor], binary: memoryview) -> dict[str, Any]:
    arrays = {}
    for tensor in tensors:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.name in arrays:
            raise BadRequest(f"the tensor {tensor.name!r:.80} is given twice: keep one")
        if size is not None and size > len(binary):
            raise BadRequest(
                f"the tensor {tensor.name!r:.80} has a binary_data_size of {size}, and the body "
                f"has {len(binary)} bytes left for it: check that, and {JSON_LENGTH}"
            )
        arrays[tensor.name] = _array(tensor, None if size is None else binary[:size])
        binary = binary[size or 0 :]
    if binary:
        raise BadRequest(f"{len(binary)} bytes follow the last tensor: check each binary_data_size")
    return arrays


def encode(
    message: dict[str, Any], key: str, arrays: Mapping[str, Any], in_binary: Container[str]
) -> tuple[bytes, dict[str, str]]:
    """The body and its headers, with the arrays under `key` of the message."""
    described, raw = [], []
    for name, array in arrays.items():
        tensor = {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype]}
        if name in in_binary:
            raw.append(packed(array))
            tensor["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            tensor["data"] = _listed(name, array)
        described.append(tensor)
    head = json.dumps({**message, key: described}).encode()
    if not raw:
        return head, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    return b"".join([head, *raw]), headers


def _array(tensor: Tensor, binary: memoryview | None) -> Any:
    what, count = f"the tensor {tensor.name!r:.80}", math.prod(tensor.shape)
    if (dtype := DTYPES.get(tensor.datatype)) is None:
        raise BadRequest(f"{what} has the datatype {tensor.datatype!r:.40}: use one of {[*DTYPES]}")
    if binary is None and tensor.data is None:
        raise BadRequest(f"{what} has no data: give that, or the parameter binary_data_size")
    if binary is None:
        array = _with_gaps(tensor.name, tensor.data, Spec(dtype, None, as_bytes=True))
    elif dtype.kind == "O":
        array = numpy.fromiter(islice(_strings(what, binary), count + 1), dtype)
    elif len(binary) == count * dtype.itemsize:
        array = numpy.frombuffer(binary, dtype).copy()  # so that it can be written to
    else:
        raise BadRequest(
            f"{what} has {len(binary)} bytes, and {tensor.datatype} of the shape {tensor.shape} "
            f"takes {count * dtype.itemsize}"
        )
    if array.size != count:
        raise BadRequest(f"{what} has {array.size} values, and its shape {tensor.shape} {count}")
    return array.reshape(tensor.shape)


def _with_gaps(name: str, data: Any, spec: Spec) -> Any:
    """A null is NaN among floats. Among other values it stays None, which only a table takes."""
    try:
        return cast(name, data, spec)
    except BadRequest:
        with suppress(ValueError, RuntimeError):  # It is nested deeper than NumPy goes.
            array = numpy.array(data, object)
            is_given = numpy.not_equal(array, None)
            array[is_given] = cast(name, array[is_given].tolist(), spec).tolist()
            return array
        raise


def _listed(name: str, array: Any) -> Any:
    if array.dtype.kind != "O":
        return array.ravel().tolist()
    try:
        return [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError:
        raise BadRequest(f"the output {name!r} is no text: ask for it as binary_data") from None


def packed(array: Any) -> bytes:
    if array.dtype.kind != "O":
        return bytes(array.tobytes())
    items = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def _strings(what: str, data: memoryview) -> Iterator[bytes]:
    while data:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
        if end > len(data):
            raise BadRequest(f"{what} is cut short: send each item's length in 4 bytes before it")
        yield bytes(data[_LENGTH.size : end])
        data = data[end:]
