"""The job for a prediction: from a request's bytes to its answer's, where the model is."""

import math
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from ..._models.jobs import LocalModel
from ..._protocols import tensors as protocol
from .._open_inference import as_request, outputs_for
from .._routes import Answer

# The field that holds each datatype's values, under NumPy's name for its type. FP16 has none.
_FIELDS = {
    "BOOL": "bool",
    "BYTES": "object",
    "FP32": "float32",
    "FP64": "float64",
    **{f"{u}INT{bits}": f"{u}int32".lower() for u in ("", "U") for bits in (8, 16, 32)},
    "INT64": "int64",
    "UINT64": "uint64",
}


def infer(model: LocalModel, body: bytes) -> Answer:
    """The answer is raw if the request was, as in MLServer, or if no typed field can hold it."""
    try:
        from . import messages
    except ImportError:
        raise InvalidModel(f"{model} has an environment that lacks protobuf: install it") from None
    sent = messages.parsed("InferRequest", body)
    arrays = outputs_for(model, as_request(_as_in_rest(sent)), memoryview(b"".join(sent.raw)))
    datatypes = {name: protocol.DATATYPES[array.dtype] for name, array in arrays.items()}
    is_raw = bool(sent.raw) or not _FIELDS.keys() >= {*datatypes.values()}
    version = str(model.description.version)
    answer = messages.new("InferResponse", name=model.name, version=version, id=sent.id)
    for name, array in arrays.items():
        tensor = answer.outputs.add(name=name, datatype=datatypes[name], shape=array.shape)
        if is_raw:
            answer.raw.append(protocol.packed(array))
        else:
            getattr(tensor.contents, _FIELDS[datatypes[name]]).extend(_values(array))
    return Answer(answer.SerializeToString(), {})


def _as_in_rest(sent: Any) -> dict[str, Any]:
    if sent.raw and len(sent.raw) != len(sent.inputs):
        raise BadRequest(
            f"there are {len(sent.inputs)} inputs and {len(sent.raw)} raw_input_contents: "
            "give one for each input, or none"
        )
    inputs = []
    for number, tensor in enumerate(sent.inputs):
        _check(tensor, is_raw=bool(sent.raw))
        parameters = _parameters(tensor)
        parameters["binary_data_size"] = len(sent.raw[number]) if sent.raw else None
        inputs.append(
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": list(tensor.shape),
                "parameters": parameters,
                "data": None if sent.raw else _typed(tensor),
            }
        )
    outputs = [{"name": asked.name, "parameters": _parameters(asked)} for asked in sent.outputs]
    return {"inputs": inputs, "outputs": outputs, "parameters": _parameters(sent)}


def _check(tensor: Any, is_raw: bool) -> None:
    what = f"the tensor {tensor.name!r:.80}"
    if is_raw and tensor.contents.ListFields():
        raise BadRequest(f"{what} has both contents and raw_input_contents: send one of them")
    if min(tensor.shape, default=0) < 0:
        raise BadRequest(f"{what} has a negative length in its shape: give its real lengths")


def _typed(tensor: Any) -> Any:
    what = f"the tensor {tensor.name!r:.80}"
    if tensor.datatype == "FP16":
        raise BadRequest(f"{what} is FP16, which has no typed field: send raw_input_contents")
    if (field := _FIELDS.get(tensor.datatype)) is None:
        return []  # The conversion names the datatypes that there are.
    values, count = getattr(tensor.contents, field), math.prod(tensor.shape[: protocol.MAX_RANK])
    if len(values) != count:
        raise BadRequest(
            f"{what} has {len(values)} values in the field for {tensor.datatype}, "
            f"and its shape {count}"
        )
    return list(values) if field == "object" else numpy.fromiter(values, field, count)


def _parameters(part: Any) -> dict[str, Any]:
    chosen = ((entry, entry.value.WhichOneof("choice")) for entry in part.parameters)
    return {entry.key: getattr(entry.value, choice) for entry, choice in chosen if choice}


def _values(array: Any) -> Any:
    if array.dtype.kind != "O":
        return array.ravel().tolist()
    return (item.encode() if isinstance(item, str) else item for item in array.flat)
