"""The table that a model was trained on, and how any way of sending rows is made into it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.model_settings.record import Field, ModelSettings

from ..._protocols.arrays import cast, dtype_named
from ..._protocols.frames import Column, check_lengths, column_of, frame_of
from ..._protocols.payloads import Table, are_records, as_records, flat_texts
from ..._protocols.signature import Spec

_MAX_LISTED = 20


@dataclass(frozen=True)
class TableForm:
    # "anything" is for a model that does not say, which gets its input as it came.
    takes: Literal["frames", "arrays", "texts", "records", "anything"]
    columns: tuple[Column, ...] = ()  # named by their position if it was trained without names
    dtype: str | None = None  # of an array, if a signature gives it
    has_underscores: bool = False  # LightGBM puts them in place of the spaces in names.
    has_vectorizer: bool = False  # behind a step of the user's own

    @classmethod
    def of_width(cls, width: int) -> Self:
        return cls("arrays", tuple(map(Column, range(width))))

    @property
    def has_names(self) -> bool:
        return bool(self.columns) and isinstance(self.columns[0].name, str)

    def declared(self, settings: ModelSettings) -> Self:
        """With what the model's other files say of its input."""
        fields, form = settings.inputs, self
        if self.takes == "anything" and (settings.takes_frames or (fields and fields[0].name)):
            form = replace(self, takes="frames")
        if not fields or self.takes in ("texts", "records"):
            return form
        if fields[0].shape is not None:
            is_number = len(fields) == 1 and dtype_named(fields[0].dtype).kind != "O"
            return replace(self, dtype=fields[0].dtype if is_number else None)
        if self.has_names:
            by_name = {self._spelled(field.name): field for field in fields}
            columns = (_declared(c, by_name.get(c.name)) for c in self.columns)
        elif len(self.columns) in (0, len(fields)):
            own = self.columns or map(Column, range(len(fields)))
            columns = (
                _declared(c._replace(name=f.name or c.name), f)
                for c, f in zip(own, fields, strict=True)
            )
        else:
            return form
        return replace(form, columns=tuple(columns))

    def specs(self) -> dict[str, Spec]:
        if self.has_names:
            return {c.name: Spec(_dtype(c), (-1,), is_required=c.is_required) for c in self.columns}
        if self.takes == "texts":
            return {"input-0": Spec(numpy.dtype(object), (-1,))}
        if not self.columns:
            return {}
        return {"input-0": Spec(numpy.dtype(self.dtype or "float64"), (-1, len(self.columns)))}

    def table(self, input: Any) -> Any:
        """What the library takes."""
        if _is_the_librarys_own(input):
            return input
        if self.takes == "texts":
            return self._texts(input)
        if self.takes == "records":
            return self._records(input)
        if _is_frame(input):
            return self._frame_in_order(input) if self.has_names else input
        if self.takes == "anything":
            input = flat_texts(input) if self.has_vectorizer else input
            return frame_of(input) if isinstance(input, Table) else input
        if isinstance(input, Table | Mapping) or are_records(input):
            return self._built(self._by_name(input))
        return self._from_rows(input)

    # Rows with names

    def _by_name(self, input: Any) -> Table:
        """The model's columns, in its order. Others are left out."""
        table = input if isinstance(input, Table) else self._as_table(input)
        names = list(table.columns)
        if not self.columns:
            return table
        if not self.has_names or all(type(name) is int for name in names):
            is_numbered = set(map(str, names)) == set(map(str, range(len(names))))
            if not (isinstance(input, Table) or is_numbered):
                raise BadRequest(
                    "the model was trained without column names, so it cannot match these: "
                    f"send each row as a list of {len(self.columns)} values"
                )
            self._check_width(len(names))
            order = sorted(names, key=int) if is_numbered else names
            matched = dict(zip((column.name for column in self.columns), order, strict=True))
        else:
            matched = self._matched(names)
        return replace(table, columns={own: table.columns[name] for own, name in matched.items()})

    def _matched(self, names: list[Any]) -> dict[Any, Any]:
        """From the model's name for each column to the caller's."""
        given = {self._spelled(name): name for name in names} | {name: name for name in names}
        if missing := [c.name for c in self.columns if c.is_required and c.name not in given]:
            raise BadRequest(
                f"the column{'s' * (len(missing) > 1)} {_some(missing)} "
                f"{'are' if len(missing) > 1 else 'is'} missing: the model takes "
                f"{_some([c.name for c in self.columns])}, and was given {_some(names)}"
            )
        return {c.name: given[c.name] for c in self.columns if c.name in given}

    def _as_table(self, input: Any) -> Table:
        if isinstance(input, Mapping):
            if all(_is_a_column(values) for values in input.values()):
                return Table(dict(input))
            if any(map(_is_a_column, input.values())) and not self._has_nested_values():
                raise BadRequest("send every column as a list, or one row with no list in it")
            input = [input]
        names = list({name: None for row in input for name in row})
        needed = self._matched(names) if self.has_names else {}
        required = {needed[c.name] for c in self.columns if c.is_required and c.name in needed}
        for number, row in enumerate(input, start=1):
            if not row.keys() >= required:
                raise BadRequest(
                    f"row {number} lacks the column {min(required - row.keys())!r}: "
                    "send null for a missing value"
                )
        return Table({name: [row.get(name) for row in input] for name in names})

    def _frame_in_order(self, frame: Any) -> Any:
        """A frame's own types stay, unless the library needs another."""
        table = self._by_name(Table(dict(frame.items())))
        columns = {column.name: column for column in self.columns}
        arrays = {
            name: values.array if _fits(values, columns[name]) else _remade(values, columns[name])
            for name, values in table.columns.items()
        }
        return type(frame)(arrays, index=frame.index, copy=False)

    def _built(self, table: Table) -> Any:
        if self.takes == "frames":
            return _not_empty(frame_of(table, self.columns))
        arrays = {
            c.name: numpy.asarray(column_of(table.columns[c.name], c, table.is_text))
            for c in self.columns
        }
        check_lengths(arrays)
        return self._typed(_not_empty(numpy.column_stack(list(arrays.values()))))

    # Rows without names

    def _from_rows(self, input: Any) -> Any:
        array = _array(input)
        if array.ndim:
            _not_empty(array)
        if array.ndim == 1 and len(self.columns) == 1 and self.takes == "frames":
            array = array.reshape(-1, 1)
        if array.ndim != 2 and self.has_names:
            raise BadRequest(
                f"send a list of rows, each with {_some([c.name for c in self.columns])}"
            )
        if array.ndim != 2 or not self.columns:  # The library may know what to do with it.
            return array
        self._check_width(array.shape[1])
        are_numbers = array.dtype.kind in "biuf"
        if are_numbers and (self.takes == "arrays" or self._are_codes()):
            return self._typed(array)
        if isinstance(input, list | tuple):  # so that whole numbers stay whole
            array = numpy.asarray(input, object)
        columns = zip((column.name for column in self.columns), array.T, strict=True)
        return self._built(Table(dict(columns)))

    def _are_codes(self) -> bool:
        """To XGBoost and LightGBM, a number in place of a category's text is its code."""
        return any(column.dtype == "category" and column.takes_texts for column in self.columns)

    def _check_width(self, width: int) -> None:
        if width != len(self.columns):
            names = f" ({_some([c.name for c in self.columns])})" * self.has_names
            raise BadRequest(
                f"the model is expecting {len(self.columns)} values in each row{names}, "
                f"and was given {width}"
            )

    def _typed(self, array: Any) -> Any:
        return cast("input-0", array, Spec(numpy.dtype(self.dtype), None)) if self.dtype else array

    # Models that start with a vectorizer

    def _texts(self, input: Any) -> Any:
        if isinstance(input, str):
            return [input]
        if isinstance(input, Table | Mapping) or are_records(input) or _is_frame(input):
            columns = input.columns if isinstance(input, Table) else input
            columns = self._as_table(input).columns if are_records(input) else columns
            if len(names := list(columns)) != 1:
                raise BadRequest(
                    f"the model takes one column of texts, and was given {_some(names)}"
                )
            input = columns[names[0]]
            input = [input] if isinstance(input, str) else input
        texts = flat_texts(input.tolist() if hasattr(input, "tolist") else input)
        if isinstance(texts, list) and not all(isinstance(t, str | bytes | list) for t in texts):
            raise BadRequest("the model takes a list of texts, with no number or null among them")
        return _not_empty(texts) if isinstance(texts, list) else texts

    def _records(self, input: Any) -> Any:
        """A vectorizer takes a key that is absent as a missing value."""
        if not (isinstance(input, Table | Mapping) or _is_frame(input)):
            return input
        if isinstance(input, Mapping) and not all(map(_is_a_column, input.values())):
            return [input]
        if not _is_frame(input):
            input = frame_of(input if isinstance(input, Table) else Table(dict(input)))
        rows = as_records({name: values.tolist() for name, values in input.items()})
        return [{k: v for k, v in row.items() if v is not None and v == v} for row in rows]

    def _spelled(self, name: Any) -> Any:
        return re.sub(r"\s", "_", name) if self.has_underscores and isinstance(name, str) else name

    def _has_nested_values(self) -> bool:
        return any(column.dtype == "object" for column in self.columns)


def _declared(column: Column, field: Field | None) -> Column:
    if field is None:
        return column
    dtype = column.dtype if column.dtype in ("category", "label") else field.dtype or "object"
    return column._replace(dtype=dtype, is_required=column.is_required and field.is_required)


def _dtype(column: Column) -> Any:
    if column.dtype in (None, "number"):
        return numpy.dtype(float)
    is_whole = column.dtype == "category" and not column.takes_texts
    return dtype_named("int64" if is_whole else column.dtype)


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
        # As objects if there is a text, since NumPy would turn the numbers into texts as well.
        objects = numpy.asarray(rows, object) if isinstance(rows, list | tuple) else None
        if objects is not None and not set(map(type, objects.flat)).isdisjoint((str, bytes)):
            return objects
        return numpy.asarray(rows)
    except ValueError:
        raise BadRequest("the rows differ in length: send null for a missing value") from None


def _not_empty(table: Any) -> Any:
    if not len(table):
        raise BadRequest("the table has no rows: send at least one")
    return table


def _is_a_column(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0


def _is_frame(input: Any) -> bool:
    return hasattr(input, "iloc") and input.ndim == 2


def _is_the_librarys_own(input: Any) -> bool:
    """A sparse matrix, a DMatrix, a Pool, or a frame of another library than pandas."""
    is_ours = isinstance(input, list | tuple | str | Mapping | Table | numpy.ndarray)
    return not (is_ours or hasattr(input, "iloc") or hasattr(input, "detach")) and (
        type(input).__module__ != "builtins"
    )


def _some(names: list[Any]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" * (len(names) > _MAX_LISTED)
    return (", ".join(f"{name!r:.80}" for name in names[:_MAX_LISTED]) or "none") + more
