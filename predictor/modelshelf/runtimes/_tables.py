"""Models that take a table with a row for each example."""

from collections.abc import Callable
from typing import Any

import numpy

from ._tensors import TensorModel, Tensors


def is_whole_table(rows: Any) -> bool:
    """A data frame or a sparse matrix, which must not be turned into an array."""
    return hasattr(rows, "columns") or hasattr(rows, "nnz")


class TableModel(TensorModel):
    _kind = "table"

    def __init__(self, model: Any, method: Callable[[Any], Any]) -> None:
        self.model, self._method = model, method

    def __call__(self, input: Any) -> Any:
        return self._method(input)  # As it is, since data frames and texts mean more than arrays.

    def _batch(self, items: list[Any]) -> list[Any]:
        if all(isinstance(item, str | dict) for item in items):  # rows for a vectorizer
            return list(self._method(items))
        if any(map(is_whole_table, items)):
            return list(map(self, items))
        return super()._batch(items)

    def _tensors(self, input: Any) -> Tensors:
        array = numpy.asarray(input)
        # A row of numbers and texts must not become all texts.
        return {0: numpy.asarray(input, dtype=object) if array.dtype.kind == "U" else array}

    def _run(self, tensors: Tensors) -> Any:
        return self._method(tensors[0])

    def _rank(self, key: str | int) -> int | None:
        return 2
