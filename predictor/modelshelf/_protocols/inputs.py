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
        payload = payload.items
        if signature.kind == "tensors" and are_records(payload):
            payload = as_columns(payload)
    if isinstance(payload, Table) and signature.kind != "table":
        payload = _from_table(signature, payload)
    if not signature.is_pipeline:
        return payload
    if isinstance(payload, list) and not payload:
        raise BadRequest(f"the request has no {signature.kind}: send at least one")
    items = flat_texts(payload)
    return items if signature.kind == "texts" else _files_only(signature, items)


def position_in(name: str) -> int | None:
    """1 for `INPUT__1`."""
    return int(found[1]) if (found := _BY_POSITION.fullmatch(name)) else None


def _from_tensors(signature: Signature, tensors: NamedTensors) -> Any:
    if not tensors.arrays:
        raise BadRequest("the request has no inputs: give at least one tensor")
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
    if signature.takes_dict:
        return given
    if len(given) == 1 and (len(named) <= 1 or first not in named):
        return lone
    positions = {position_in(name): name for name in given}
    if (
        tensors.may_be_numbered
        and None not in positions
        and len(positions) == len(given)
        and given.keys().isdisjoint(named)
    ):
        return tuple(given[name] for name in sorted(given, key=lambda n: position_in(n) or 0))
    return given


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
    columns = {name: flat_texts(values) for name, values in table.columns.items()}
    if signature.is_pipeline:
        if len(set(map(_length, columns.values()))) > 1:
            raise BadRequest(f"{' and '.join(map(str, columns))} must have the same length")
        return next(iter(columns.values())) if len(columns) == 1 else as_records(columns)
    if signature.kind != "tensors":
        return frame_of(table)
    if table.is_text:
        columns = {name: _numbers_if_possible(values) for name, values in columns.items()}
    if len(signature.inputs) > 1 or columns.keys() == signature.inputs.keys():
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


def _files_only(signature: Signature, input: Any) -> Any:
    """A pipeline for images or sound takes a text for a path or an address, and would open it."""
    if signature.kind == "sounds" and (samples := _samples(input)) is not None:
        return samples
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
