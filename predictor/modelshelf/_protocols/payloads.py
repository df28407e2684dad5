"""The forms in which a request carries its input. `inputs.py` turns each into a model's input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Instances:
    """A list with an entry for each example."""

    items: list[Any]

    def __len__(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class NamedTensors:
    """The arrays of an Open Inference request, with MLServer's content types."""

    arrays: dict[str, Any]
    content_types: Mapping[str, object]  # by tensor
    are_columns: bool = False
    may_be_numbered: bool = True  # Names like INPUT__0 stand for positions.


@dataclass(frozen=True)
class Table:
    """Columns that the caller has said are a data frame. Their order counts if names cannot."""

    columns: dict[Any, Any]  # lists or arrays, by name or else by position
    is_text: bool = False  # It came as CSV, so only the model knows which values are numbers.
    index: list[Any] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))


@dataclass(frozen=True)
class Rows:
    """Marks an item of a batch as several rows, and not as one example."""

    input: Any


class Request(NamedTuple):
    payload: Any  # one of the first three above, or any JSON value
    method: object = None
    parameters: object = None


def are_records(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(row, Mapping) for row in value)


def is_frame(value: Any) -> bool:
    """Of pandas, which need not be installed."""
    return hasattr(value, "iloc") and value.ndim == 2


def is_column(value: Any) -> bool:
    """Whether it holds several values, as a list or an array does and a text does not."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_columns(records: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """As in pandas, a key that only some records have is a missing value in the others."""
    keys = {key: None for row in records for key in row}
    return {key: [row.get(key) for row in records] for key in keys}


def as_records(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]


def flat_texts(value: Any) -> Any:
    """Texts of the shape [N, 1] are a list of N texts."""
    is_nested = isinstance(value, list) and all(
        isinstance(row, list) and len(row) == 1 and isinstance(row[0], str | bytes) for row in value
    )
    return [row[0] for row in value] if is_nested else value
