"""Makes the table that a model was trained on, out of any way of sending rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.shared.text import first_few

from ..._protocols.arrays import as_array, cast
from ..._protocols.frames import Column, check_lengths, column_of, frame_of, looks_like_dates
from ..._protocols.payloads import (
    Table,
    are_records,
    as_columns,
    as_records,
    flat_texts,
    is_column,
    is_frame,
)
from ..._protocols.signature import Spec
from .form import TableForm

_MAX_LISTED = 20
_NUMBER = re.compile(r"[-+.\d][-+.\deE]*|")


def guesses_for(form: TableForm, input: Any) -> Iterator[Any]:
    """The tables to try in turn: several only where the model does not say what it takes."""
    if form.is_guess and not form.columns and are_records(input):
        yield input
    yield table_for(form, input)
    if is_frame(input) or not is_frame(plain := table_for(form, input)):
        return
    # JSON has no dates and no categories, and a null has no type.
    typed = {column.name for column in form.columns if column.dtype}
    open = {name: values for name, values in plain.items() if name not in typed}
    richer = {
        name: column_of(values.tolist(), Column(name, "datetime"))
        for name, values in open.items()
        if looks_like_dates(values)
    }
    richer |= {c.name: _remade(open[c.name], c) for c in form.later_categories if c.name in open}
    nulls = [name for name, values in open.items() if values.isna().all() and name not in richer]
    as_dates = {name: open[name].astype(object).astype("datetime64[ns]") for name in nulls}
    as_texts = {name: open[name].astype(object) for name in nulls}
    for changes in [richer] * bool(richer) + [richer | as_dates, richer | as_texts] * bool(nulls):
        changed = plain.copy()
        for name, values in changes.items():
            changed[name] = values
        yield changed


def table_for(form: TableForm, input: Any) -> Any:
    if _is_the_librarys_own(input):
        return input
    if form.takes == "texts":
        return _texts(form, input)
    if form.takes == "records":
        return _records(form, input)
    if is_frame(input):
        may_lack_some = form.is_guess and not set(input.columns) >= set(form.names)
        return _frame_in_order(form, input) if form.has_names and not may_lack_some else input
    if form.takes == "anything":
        input = flat_texts(input) if form.has_vectorizer else input
        return frame_of(input) if isinstance(input, Table) else input
    if isinstance(input, Table | Mapping) or are_records(input):
        return _built(form, _by_name(form, input))
    return _from_rows(form, input)


# Rows with names


def _by_name(form: TableForm, input: Any) -> Table:
    """The model's columns, in its order. Others are left out."""
    table = input if isinstance(input, Table) else _as_table(form, input)
    names = list(table.columns)
    if not form.columns:
        return table
    are_positions = all(type(name) is int for name in names) and {*map(str, names)} != {*form.names}
    if not form.has_names or are_positions:
        is_numbered = set(map(str, names)) == set(map(str, range(len(names))))
        if not (isinstance(input, Table) or is_numbered):
            raise BadRequest(
                "the model was trained without column names, so it cannot match these: "
                f"send each row as a list of {len(form.columns)} values"
            )
        if table.is_text and not is_numbered and all(map(_NUMBER.fullmatch, names)):
            raise BadRequest("the CSV starts with a row of values: put a line of names above it")
        _check_width(form, len(names))
        order = sorted(names, key=int) if is_numbered else names
        matched = dict(zip((column.name for column in form.columns), order, strict=True))
    else:
        matched = _matched(form, names)
    return replace(table, columns={own: table.columns[name] for own, name in matched.items()})


def _matched(form: TableForm, names: list[Any]) -> dict[Any, Any]:
    """From the model's name for each column to the caller's."""
    given = {form.spelled(str(name).strip()): name for name in names} | {
        name: name for name in names
    }
    if missing := [c.name for c in form.columns if c.is_required and c.name not in given]:
        raise BadRequest(
            f"the column{'s' * (len(missing) > 1)} {_some(missing)} "
            f"{'are' if len(missing) > 1 else 'is'} missing: the model takes "
            f"{_some(form.names)}, and was given {_some(names)}"
        )
    return {c.name: given[c.name] for c in form.columns if c.name in given}


def _as_table(form: TableForm, input: Any) -> Table:
    if isinstance(input, Mapping):
        if all(is_column(values) for values in input.values()):
            return Table(dict(input))
        if any(map(is_column, input.values())) and not any(
            c.dtype == "object" for c in form.columns
        ):
            raise BadRequest("send every column as a list, or one row with no list in it")
        input = [input]
    columns = as_columns(input)
    needed = _matched(form, list(columns)) if form.has_names else {}
    required = {needed[c.name] for c in form.columns if c.is_required and c.name in needed}
    for number, row in enumerate(input, start=1):
        if not row.keys() >= required:
            raise BadRequest(
                f"row {number} lacks the column {min(required - row.keys())!r}: "
                "send null for a missing value"
            )
    return Table(columns)


def _frame_in_order(form: TableForm, frame: Any) -> Any:
    """A frame's own types stay, unless the library needs another."""
    table = _by_name(form, Table(dict(frame.items())))
    columns = {column.name: column for column in form.columns}
    arrays = {
        name: values.array if _fits(values, columns[name]) else _remade(values, columns[name])
        for name, values in table.columns.items()
    }
    return type(frame)(arrays, index=frame.index, copy=False)


def _built(form: TableForm, table: Table) -> Any:
    if form.takes == "frames":
        return _not_empty(frame_of(table, form.columns))
    arrays = {
        c.name: numpy.asarray(column_of(table.columns[c.name], c, table.is_text))
        for c in form.columns
    }
    check_lengths(arrays)
    return _typed(form, _not_empty(numpy.column_stack(list(arrays.values()))))


# Rows without names


def _from_rows(form: TableForm, input: Any) -> Any:
    if not form.columns:
        return input
    array = _array(input)
    if array.ndim:
        _not_empty(array)
    if array.ndim == 1 and len(form.columns) == 1 and form.takes == "frames":
        array = array.reshape(-1, 1)
    if array.ndim != 2 and form.has_names:
        raise BadRequest(f"send a list of rows, each with {_some(form.names)}")
    if array.ndim != 2:  # The library may know what to do with it.
        return array
    _check_width(form, array.shape[1])
    are_numbers = array.dtype.kind in "biuf"
    if are_numbers and (form.takes == "arrays" or _are_codes(form)):
        return _typed(form, array)
    if isinstance(input, list | tuple):  # so that whole numbers stay whole
        array = numpy.asarray(input, object).reshape(array.shape)
    columns = zip((column.name for column in form.columns), array.T, strict=True)
    return _built(form, Table(dict(columns)))


def _are_codes(form: TableForm) -> bool:
    """To XGBoost and LightGBM, a number in place of a category's text is its code."""
    return any(column.dtype == "category" and column.takes_texts for column in form.columns)


def _check_width(form: TableForm, width: int) -> None:
    if width != len(form.columns):
        names = f" ({_some(form.names)})" * form.has_names
        raise BadRequest(
            f"the model is expecting {len(form.columns)} values in each row{names}, "
            f"and was given {width}"
        )


def _typed(form: TableForm, array: Any) -> Any:
    if array.dtype.kind in "iu" and all(column.dtype == "number" for column in form.columns):
        array = array.astype(float)  # LightGBM would round whole numbers to float32.
    return cast("input-0", array, Spec(numpy.dtype(form.dtype), None)) if form.dtype else array


# Models that start with a vectorizer


def _texts(form: TableForm, input: Any) -> Any:
    if isinstance(input, str):
        return [input]
    if isinstance(input, Table | Mapping) or are_records(input) or is_frame(input):
        columns = input.columns if isinstance(input, Table) else input
        columns = _as_table(form, input).columns if are_records(input) else columns
        if len(names := list(columns)) != 1:
            raise BadRequest(f"the model takes one column of texts, and was given {_some(names)}")
        input = columns[names[0]]
        input = [input] if isinstance(input, str) else input
    texts = flat_texts(input.tolist() if hasattr(input, "tolist") else input)
    if isinstance(texts, list) and not all(isinstance(t, str | bytes | list) for t in texts):
        raise BadRequest("the model takes a list of texts, with no number or null among them")
    return _not_empty(texts) if isinstance(texts, list) else texts


def _records(form: TableForm, input: Any) -> Any:
    """A vectorizer takes a key that is absent as a missing value."""
    if not (isinstance(input, Table | Mapping) or is_frame(input)):
        if isinstance(input, list) and form.columns and not are_records(input):
            raise BadRequest(f"send each row as a record, with any of {_some(form.names)}")
        return input
    if isinstance(input, Mapping) and not all(map(is_column, input.values())):
        return [input]
    if not is_frame(input):
        input = frame_of(input if isinstance(input, Table) else Table(dict(input)), form.columns)
    rows = as_records({name: values.tolist() for name, values in input.items()})
    return [{k: v for k, v in row.items() if v is not None and v == v} for row in rows]


# Helpers


def _fits(values: Any, column: Column) -> bool:
    if column.dtype == "category":
        return bool(values.dtype.name == "category")
    if column.dtype in ("float32", "int32") or str(column.dtype).startswith("datetime"):
        return bool(values.dtype.name == column.dtype or values.dtype.kind == "M")
    return column.dtype != "number" or values.dtype.name != "object"


def _remade(values: Any, column: Column) -> Any:
    return column_of(values.astype(object).where(values.notna(), None).tolist(), column)


def _array(rows: Any) -> Any:
    rows = rows.detach().cpu() if hasattr(rows, "detach") else rows
    if isinstance(rows, numpy.ndarray):
        return rows
    try:
        return as_array(rows)
    except ValueError:
        raise BadRequest("the rows differ in length: send null for a missing value") from None


def _not_empty(table: Any) -> Any:
    if not len(table):
        raise BadRequest("the table has no rows: send at least one")
    return table


def _is_the_librarys_own(input: Any) -> bool:
    """A sparse matrix, a DMatrix, a Pool, or a frame of another library than pandas."""
    is_ours = isinstance(input, list | tuple | str | Mapping | Table | numpy.ndarray)
    return not (is_ours or hasattr(input, "iloc") or hasattr(input, "detach")) and (
        type(input).__module__ != "builtins"
    )


def _some(names: list[Any]) -> str:
    return first_few([f"{name!r:.80}" for name in names], _MAX_LISTED) or "none"
