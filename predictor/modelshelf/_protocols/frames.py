"""Makes a pandas frame of a request's columns, each of the type that the model was trained on."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

import numpy

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from .arrays import as_array, cast
from .bodies import from_base64
from .payloads import Table
from .signature import Spec

_NO_NUMBER = {"", "na", "n/a", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_CODE = re.compile(r"0\d+")  # A postcode would lose its zeros as a number.
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?")


class Column(NamedTuple):
    name: Any
    # A type of NumPy's, or "number", "str", "bytes", "date", "datetime" or "category". A "label" is
    # a text or a whole number, and an "object" is nested. None if the model does not say.
    dtype: str | None = None
    categories: tuple[Any, ...] = ()
    is_required: bool = True
    missing: Any = numpy.nan  # what stood for a missing value in training
    if_unseen: str = ""  # the reason to give for refusing a new category; empty if it takes any

    @property
    def takes_texts(self) -> bool:
        return self.dtype == "str" or any(isinstance(c, str) for c in self.categories[:1])


def frame_of(table: Table, columns: Iterable[Column] = ()) -> Any:
    """The columns that the model does not describe get the type that pandas would give them."""
    known = {column.name: column for column in columns}
    arrays = {
        name: column_of(values, known.get(name, Column(name)), table.is_text)
        for name, values in table.columns.items()
    }
    check_lengths(arrays)
    if table.index is not None and len(table.index) != len(table):
        raise BadRequest('"index" must have an entry for each row')
    return _pandas().DataFrame(arrays, index=table.index)


def check_lengths(arrays: dict[Any, Any]) -> None:
    first = next(iter(arrays), None)
    for name, values in arrays.items():
        if len(values) != len(arrays[first]):
            raise BadRequest(
                f"the column {name!r:.80} has {len(values)} values, "
                f"and {first!r:.80} has {len(arrays[first])}"
            )


def column_of(values: Any, column: Column, is_text: bool = False) -> Any:
    values = _flat(values, column)
    if is_text:
        values = _parsed(values, column)
    kind = column.dtype
    if kind in (None, "object"):
        return _as_pandas_would(values, column)
    if kind == "number":
        return _numbers(values, column)
    if str(kind).startswith("date"):
        return _dates(values, column)
    if kind in ("str", "bytes", "category", "label"):
        return _labels(_listed(values), column)
    numbers = _numbers(values, column)
    has_gaps = numbers.dtype.kind == "f" and numpy.isnan(numbers).any()
    is_kept = has_gaps and not str(kind).startswith("float")  # Whole numbers have no NaN.
    return numbers if is_kept else cast(column.name, numbers, Spec(numpy.dtype(kind), None))


def looks_like_dates(values: Any) -> bool:
    given = values.dropna() if values.dtype.kind == "O" else ()
    return len(given) > 0 and all(isinstance(v, str) and _DATE.fullmatch(v) for v in given)


def _pandas() -> Any:
    try:
        import pandas
    except ModuleNotFoundError:
        raise InvalidModel("a table with named columns needs pandas: pip install pandas") from None
    return pandas


def _flat(values: Any, column: Column) -> Any:
    """A column may come in the shape [N, 1]."""
    if hasattr(values, "ndim") and not isinstance(values, list):
        if (array := numpy.asarray(values)).shape[1:] in ((), (1,)):
            return array.reshape(-1)
        return list(array)
    if not isinstance(values, list | tuple):
        raise BadRequest(f"the column {column.name!r:.80} must be a list, as the others are")
    is_nested = all(isinstance(value, list) and len(value) == 1 for value in values)
    return [value[0] for value in values] if is_nested and column.dtype != "object" else values


def _listed(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, numpy.ndarray) else list(values)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _parsed(texts: list[str], column: Column) -> list[Any]:
    """The values of a column of CSV."""
    is_code = column.dtype in (None, "label") and any(map(_CODE.fullmatch, texts))
    if not (column.takes_texts or is_code or column.dtype == "bytes"):
        words = [text.strip().lower() for text in texts]
        for parse in (int, float, _BOOLEANS.__getitem__):
            with suppress(ValueError, KeyError):
                return [None if word in _NO_NUMBER else parse(word) for word in words]
    return [text or None for text in texts]


def _as_pandas_would(values: Any, column: Column) -> Any:
    if isinstance(values, numpy.ndarray) and values.dtype.kind != "O":
        return values
    given = [value for value in values if not _is_missing(value)]
    kinds = set(map(type, given))
    # Beside a gap, whole numbers become floats, which cannot hold the largest.
    if kinds <= {int, float} and all(type(v) is float or abs(v) <= 2**53 for v in given):
        return _numbers(values, column)
    filled = [column.missing if _is_missing(value) else value for value in values]
    is_exact = len(given) < len(filled) and kinds <= {int, float}
    return _pandas().Series(filled, dtype=object if is_exact else None).array


def _numbers(values: Any, column: Column) -> Any:
    if isinstance(values, numpy.ndarray) and values.dtype.kind in "biuf":
        return values
    with suppress(ValueError, TypeError, OverflowError):
        array = as_array(_listed(values))
        if array.ndim == 1:
            return array if array.dtype.kind in "biuf" else numpy.asarray(_listed(values), float)
    unfit = next((v for v in values if not isinstance(v, int | float | None)), values[0])
    raise _unfit(column, "numbers", unfit)


def _dates(values: Any, column: Column) -> Any:
    if getattr(values, "dtype", numpy.dtype(object)).kind == "M":
        return values
    for value in (values := _listed(values)):
        if not (_is_missing(value) or isinstance(value, str | date)):
            raise _unfit(column, "dates such as 2025-06-01T08:30:00", value)
    try:
        dates = _pandas().to_datetime(values, format="ISO8601")
    except ValueError as error:
        raise BadRequest(
            f"the column {column.name!r:.80} takes dates such as 2025-06-01T08:30:00, "
            f"all in one time zone: {str(error).partition('. ')[0]:.200}"
        ) from None
    if column.dtype == "date":
        return dates.date
    return (dates if column.dtype == "datetime" else dates.tz_localize(None)).array


def _labels(values: list[Any], column: Column) -> Any:
    labels = [None if _is_missing(value) else _label(value, column) for value in values]
    if column.dtype == "category":
        return _categorical(labels, column)
    filled = [column.missing if label is None else label for label in labels]
    has_one_kind = column.dtype == "str" and column.missing is not None and any(labels)
    return _pandas().Series(filled, dtype=None if has_one_kind else object).array


def _categorical(labels: list[Any], column: Column) -> Any:
    """With the very categories of its training, in their order and their type."""
    trained = set(column.categories)
    unseen = list(dict.fromkeys(x for x in labels if x is not None and x not in trained))
    if unseen and column.if_unseen:
        raise BadRequest(
            f"the column {column.name!r:.80} has {unseen[0]!r:.80}, {column.if_unseen}"
        )
    categories = [*column.categories, *unseen]
    return _pandas().Categorical(
        labels, categories if column.takes_texts else numpy.array(categories)
    )


def _label(value: Any, column: Column) -> Any:
    if column.dtype == "bytes" and isinstance(value, str | bytes):
        return from_base64(value) if isinstance(value, str) else value
    if column.dtype == "label" and type(value) is int and abs(value) >= 2**63:
        return str(value)
    if isinstance(value, str):
        if column.takes_texts or column.dtype == "label":
            return value
    elif isinstance(value, int | float) and not column.takes_texts and column.dtype != "bytes":
        return int(value) if isinstance(value, float) and value.is_integer() else value
    raise _unfit(column, "texts" if column.takes_texts else "whole numbers", value)


def _unfit(column: Column, takes: str, value: object) -> BadRequest:
    return BadRequest(f"the column {column.name!r:.80} takes {takes}, and has {value!r:.80}")
