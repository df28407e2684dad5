"""One table, in every form in which a client may send it."""

import json
import struct

import numpy
import pandas

LENGTH = "Inference-Header-Content-Length"


def _values(column):
    """As JSON has them."""
    values = column.astype(object).where(column.notna(), None)
    return [v.isoformat() if isinstance(v, pandas.Timestamp) else v for v in values.tolist()]


def as_columns(frame):
    return {str(name): _values(column) for name, column in frame.items()}


def as_lists(frame):
    return [list(row) for row in zip(*as_columns(frame).values(), strict=True)]


def as_records(frame):
    return [dict(zip(map(str, frame), row, strict=True)) for row in as_lists(frame)]


def as_split(frame):
    return {"columns": list(frame), "data": as_lists(frame)}


def as_tensors(frame, shape=(), nulls=True):
    """A tensor for each column, with MLServer's content types. Without `nulls`, floats have NaN."""
    tensors = []
    for name, values in as_columns(frame).items():
        dtype = frame[name if name in frame else int(name)].dtype
        kind = (dtype.categories.dtype if dtype.name == "category" else dtype).kind
        datatype = {"f": "FP64", "i": "INT64", "b": "BOOL"}.get(kind, "BYTES")
        if kind == "f" and not nulls:
            values = [numpy.nan if value is None else value for value in values]
        tensor = {
            "name": name,
            "shape": [len(values), *shape],
            "datatype": datatype,
            "data": values,
        }
        content_type = {"M": "datetime", "O": "str"}.get(kind)
        tensors.append(
            tensor | ({"parameters": {"content_type": content_type}} if content_type else {})
        )
    return tensors


def raw_bytes(tensor):
    if tensor["datatype"] != "BYTES":
        return numpy.array(tensor["data"], dtype_of(tensor["datatype"])).tobytes()
    return b"".join(struct.pack("<I", len(t.encode())) + t.encode() for t in tensor["data"])


def dtype_of(datatype):
    return datatype.lower().replace("fp", "float")


def in_binary(request):
    """The body and its headers. A tensor with a null stays JSON, since binary has none."""
    tensors, packed = [], b""
    for tensor in request["inputs"]:
        if None in tensor["data"]:
            tensors.append(tensor)
            continue
        raw = raw_bytes(tensor)
        parameters = tensor.get("parameters", {}) | {"binary_data_size": len(raw)}
        tensors.append({**tensor, "data": None, "parameters": parameters})
        packed += raw
    head = json.dumps(request | {"inputs": tensors}).encode()
    return head + packed, {LENGTH: str(len(head))}


def arrays_in(reply):
    assert reply.status == 200, reply.json
    outputs = reply.json["outputs"]
    return {output["name"]: numpy.reshape(output["data"], output["shape"]) for output in outputs}


def assert_same(answer, own, what=""):
    """Labels are equal. Floats may differ in their last digits, as between two batches."""
    answer, own = numpy.asarray(answer), numpy.asarray(own)
    assert answer.shape == own.shape, what
    if own.dtype.kind == "f":
        numpy.testing.assert_allclose(answer, own, rtol=1e-6, atol=1e-9, err_msg=str(what))
    else:
        assert [(type(v), v) for v in answer.ravel().tolist()] == [
            (type(v), v) for v in own.ravel().tolist()
        ], what
