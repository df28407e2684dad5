"""Turns what a model gives into JSON or into named tensors, with no value changed."""

import base64
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest

from .arrays import as_array
from .inputs import position_in
from .payloads import are_records, as_columns, as_records, is_frame
from .signature import Signature


def plain(output: Any, name: str = "") -> Any:
    """What JSON can hold. As in TensorFlow Serving, an output named `…_bytes` is never text."""
    if is_frame(output):
        return as_records({str(column): plain(values) for column, values in output.items()})
    if isinstance(output, Mapping):
        return {str(key): plain(value, str(key)) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return [plain(item, name) for item in output]
    if isinstance(output, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return _b64(output) if name.endswith("_bytes") else output.decode()
        return _b64(output)
    if type(output).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(output, date | time):
        return output.isoformat()
    if not hasattr(output := _dense(output), "tolist"):
        return output
    kind = getattr(getattr(output, "dtype", None), "kind", "f")
    return plain(output.tolist(), name) if kind in "OS" else output.tolist()


def as_json(signature: Signature, output: Any, rows: int | None) -> Any:
    """With `rows`, named outputs that have that many rows are given row by row."""
    answer = plain(output, _lone_name(signature))
    are_columns = isinstance(answer, dict) and all(
        isinstance(column, list) and len(column) == rows for column in answer.values()
    )
    return as_records(answer) if are_columns and answer else answer


def as_tensors(signature: Signature, output: Any, asked: Sequence[str]) -> dict[str, Any]:
    """The outputs that were asked for, or else all."""
    if name := _lone_name(signature):
        output = {name: output}
    elif _is_a_matrix(signature, output, asked):
        output = output.to_numpy()
    named, parts = _parts(output)
    named = named or {f"output-{index}": part for index, part in enumerate(parts)}
    chosen = {}
    for name in asked or named:
        # Nothing tells what a loader's function calls its one output, so any name will do.
        takes_any = len(parts) == len(asked) == 1 and signature.kind in ("other", "handler")
        position = 0 if takes_any else _position(signature, name)
        if name in named:
            chosen[name] = named[name]
        elif position is not None and position < len(parts):
            chosen[name] = parts[position]
        else:
            known = [*named, *(signature.outputs if parts else ()), *signature.method_names]
            raise BadRequest(
                f"the model has no output {name!r:.80}: it gives {list(dict.fromkeys(known))}"
            )
    return {name: _array(value) for name, value in chosen.items()}


def as_tensors_of_method(method: str, output: Any) -> dict[str, Any]:
    """The first has the method's name. More follow as `METHOD.NAME` or `METHOD.1`."""
    if is_frame(output) or are_records(output):  # It is asked for as one tensor.
        return {method: _array(output)}
    named, parts = _parts(output)
    named = named or dict(zip(map(str, range(len(parts))), parts, strict=True))
    return {
        f"{method}.{name}" if index else method: _array(value)
        for index, (name, value) in enumerate(named.items())
    }


def _lone_name(signature: Signature) -> str:
    is_named = signature.names_outputs and len(signature.outputs) == 1
    return next(iter(signature.outputs)) if is_named else ""


def _is_a_matrix(signature: Signature, output: Any, asked: Sequence[str]) -> bool:
    """A loader's frame of numbers is one tensor, unless its columns are asked for."""
    if signature.kind != "other" or signature.outputs or not is_frame(output):
        return False
    return output.to_numpy().dtype.kind != "O" and set(map(str, output)).isdisjoint(asked)


def _parts(output: Any) -> tuple[dict[str, Any], list[Any]]:
    """The output's parts, either by name or by position."""
    if are_records(output) and isinstance(output, list):
        output = as_columns(output)
    if isinstance(output, Mapping) or is_frame(output):
        return {str(name): value for name, value in output.items()}, []
    return {}, list(output) if isinstance(output, tuple) else [output]


def _position(signature: Signature, name: str) -> int | None:
    """Triton's rule for TorchScript: the number in the name, or else its place in the config."""
    if signature.kind not in ("tensors", "other"):
        return None
    if (position := position_in(name)) is None and name in signature.outputs:
        return list(signature.outputs).index(name)
    return position


def _array(value: Any) -> Any:
    """What is neither numbers nor texts comes as JSON."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value  # NumPy lacks that.
    value = _dense(value)
    try:
        array = as_array(value)
    except ValueError:  # Its rows differ in length.
        array = numpy.fromiter(value, object)
    if array.dtype.kind not in "SUO":
        return array
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds in ({bool}, {float}) or (kinds == {int} and max(map(abs, items)) < 2**63):
        return numpy.asarray(items).reshape(array.shape)
    return numpy.fromiter(map(_text, items), object).reshape(array.shape)


def _text(item: Any) -> str | bytes:
    value = item if isinstance(item, bytes) else plain(item)
    return value if isinstance(value, str | bytes) else json.dumps(value)


def _dense(value: Any) -> Any:
    """An array in place of a sparse matrix or a series, and texts in place of dates."""
    if hasattr(value, "toarray"):
        return value.toarray()
    if hasattr(value, "iloc"):
        kind = value.dtype if value.ndim == 1 else None
        is_numpy = kind is None or (isinstance(kind, numpy.dtype) and kind.kind != "M")
        return value.to_numpy(None if is_numpy else object)
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        return numpy.datetime_as_string(value)
    return value


def _b64(content: bytes | bytearray) -> dict[str, str]:
    return {"b64": base64.b64encode(content).decode()}
