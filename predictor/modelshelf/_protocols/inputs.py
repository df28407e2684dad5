"""The one conversion from what a request carries to what a model takes, by its signature."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest

from .bodies import from_base64
from .frames import frame_of
from .payloads import (
    Instances,
    NamedTensors,
    Table,
    are_records,
    as_columns,
    as_records,
    flat_texts,
)
from .signature import Signature

_BY_POSITION = re.compile(r".*__(\d{1,4})")  # as Triton names TorchScript's tensors


def model_input(signature: Signature, payload: Any) -> Any:
    if isinstance(payload, NamedTensors):
        payload = _from_tensors(signature, payload)
    elif isinstance(payload, Instances):
        payload = _from_instances(signature, payload.items)
    if isinstance(payload, Table):
        payload = _from_table(signature, payload)
    return _for_pipeline(signature, payload) if signature.is_pipeline else payload


def position_in(name: str) -> int | None:
    """1 for `INPUT__1`."""
    return int(found[1]) if (found := _BY_POSITION.fullmatch(name)) else None


def _from_instances(signature: Signature, items: list[Any]) -> Any:
    if signature.kind != "tensors" or not are_records(items):
        return items
    columns = as_columns(items)
    for number, record in enumerate(items, start=1):
        if lacking := [name for name in columns if name not in record]:
            raise BadRequest(f"instance {number} lacks {lacking[0]!r:.80}, which others have")
    return columns


def _from_tensors(signature: Signature, tensors: NamedTensors) -> Any:
    if not tensors.arrays:
        raise BadRequest("the request has no inputs: give at least one tensor")
    if signature.kind != "table" and not tensors.are_columns:
        _check_no_gaps(tensors)
    given = {
        name: _values(signature, array, tensors.content_types.get(name))
        for name, array in tensors.arrays.items()
    }
    (first, lone), named = next(iter(given.items())), signature.inputs
    if signature.kind == "table":
        is_a_column = first in named and tensors.arrays[first].shape[1:] in ((), (1,))
        if tensors.are_columns or (named and len(given) > 1) or is_a_column:
            return Table(given)
        return given if len(given) > 1 else lone
    if signature.kind == "texts" and len(given) > 1:
        return Table(given)
    if signature.takes_dict or first in signature.columns:
        return given
    if tensors.may_be_numbered and given.keys().isdisjoint(named) and (ordered := _numbered(given)):
        return _by_position(signature, ordered)
    return lone if len(given) == 1 and (len(named) <= 1 or first not in named) else given


def _check_no_gaps(tensors: NamedTensors) -> None:
    for name, array in tensors.arrays.items():
        if array.dtype.kind == "O" and any(item is None for item in array.flat):
            raise BadRequest(f"the tensor {name!r:.80} has a null, which only floats can hold")


def _numbered(given: dict[str, Any]) -> dict[int, Any]:
    """The tensors in order, if each has a number of its own."""
    found = {n: value for name, value in given.items() if (n := position_in(name)) is not None}
    return dict(sorted(found.items())) if len(found) == len(given) else {}


def _by_position(signature: Signature, given: dict[int, Any]) -> Any:
    """Where optional inputs are left out, the others must not move up in their place."""
    positions, names = list(given), list(signature.inputs)
    if signature.kind == "tensors" and positions[-1] >= len(given):
        by_name = {names[n]: value for n, value in given.items() if n < len(names)}
        if len(by_name) == len(given) and by_name.keys() >= set(signature.required):
            return by_name
        if positions[-1] - positions[0] >= len(given):
            raise BadRequest(f"the inputs have the numbers {positions[:20]}: leave none out")
    return tuple(given.values()) if len(given) > 1 else given[positions[0]]


def _values(signature: Signature, array: Any, content_type: object) -> Any:
    """Numbers stay an array. Texts become lists, which is what the libraries take."""
    if array.dtype.kind != "O":
        return array
    if signature.kind not in ("other", "handler"):  # The user's own code gets what was sent.
        if content_type == "base64":
            return _each(from_base64, array)
        if content_type == "datetime":
            return _each(_date, array)
        if signature.kind in ("images", "sounds"):
            return array.tolist()
    with suppress(UnicodeDecodeError):
        return _each(bytes.decode, array)
    return array


def _each(convert: Any, array: Any) -> Any:
    items = (convert(item) if isinstance(item, bytes) else item for item in array.flat)
    return numpy.fromiter(items, object).reshape(array.shape).tolist()


def _date(text: bytes) -> Any:
    try:
        return datetime.fromisoformat(text.decode())
    except ValueError:
        raise BadRequest(f"{text!r:.40} is no date: write it like 2025-06-01T08:30:00") from None


def _from_table(signature: Signature, table: Table) -> Any:
    if signature.kind == "table":
        return table
    if signature.kind == "tensors":
        return _table_as_tensors(signature, table)
    if not signature.is_pipeline:
        return frame_of(table)
    columns = {name: flat_texts(values) for name, values in table.columns.items()}
    if len(set(map(_length, columns.values()))) > 1:
        raise BadRequest(f"{' and '.join(map(str, columns))} must have the same length")
    return next(iter(columns.values())) if len(columns) == 1 else as_records(columns)


def _table_as_tensors(signature: Signature, table: Table) -> Any:
    """A tensor for each column, or else one tensor with all of them."""
    convert = _numbers_if_possible if table.is_text else flat_texts
    columns = {name: convert(values) for name, values in table.columns.items()}
    if signature.columns and 0 not in columns:
        return columns
    if len(signature.required) > 1 or columns.keys() <= signature.inputs.keys():
        return {name: values for name, values in columns.items() if name in signature.inputs}
    return [list(row) for row in zip(*columns.values(), strict=True)]


def _length(values: Any) -> int:
    if not isinstance(values, list):
        raise BadRequest("send each input as a list of texts, so as BYTES of the shape [N]")
    return len(values)


def _numbers_if_possible(texts: list[str]) -> list[Any]:
    for kind in (int, float):
        with suppress(ValueError):
            return [kind(text) if text else None for text in texts]
    return texts


def _for_pipeline(signature: Signature, input: Any) -> Any:
    if isinstance(input, list) and not input:
        raise BadRequest(f"the request has no {signature.kind}: send at least one")
    items = flat_texts(input)
    return items if signature.kind == "texts" else _files_only(signature, items)


def _files_only(signature: Signature, input: Any) -> Any:
    """A pipeline for images or sound takes a text for a path or an address, and would open it."""
    if signature.kind == "sounds" and (samples := _samples(input)) is not None:
        return samples
    if isinstance(input, Mapping) and list(map(type, input.values())) == [bytes]:
        [input] = input.values()  # as in {"image_bytes": {"b64": …}}
    if isinstance(input, list | tuple):
        return [_files_only(signature, item) for item in input]
    if isinstance(input, bytes) and signature.kind == "images":
        return f"data:image/*;base64,{base64.b64encode(input).decode()}"
    if isinstance(input, str | Mapping):
        raise BadRequest(
            f"a model for {signature.kind} takes a file's bytes here, and no path or address: "
            'send them as the body, as BYTES, or as {"b64": ...}'
        )
    return input


def _samples(input: Any) -> Any:
    if isinstance(input, numpy.ndarray):
        return list(input) if input.ndim == 2 else input
    if isinstance(input, list) and input and all(type(item) in (int, float) for item in input):
        return numpy.asarray(input, numpy.float32)
    return None
