"""The table that a model was trained on, as far as the model or its files show it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy

from modelshelf_sidecar.model_settings.record import Field, ModelSettings

from ..._protocols.arrays import dtype_named
from ..._protocols.frames import Column
from ..._protocols.signature import Spec


@dataclass(frozen=True)
class TableForm:
    # "anything" is for a model that does not say, which gets its input as it came.
    takes: Literal["frames", "arrays", "texts", "records", "anything"]
    columns: tuple[Column, ...] = ()  # named by their position if it was trained without names
    dtype: str | None = None  # of an array, if a signature gives it
    has_underscores: bool = False  # LightGBM puts them in place of the spaces in names.
    has_vectorizer: bool = False  # behind a step of the user's own
    # For a first step of the user's own, which checks nothing and may take records as well.
    is_guess: bool = False
    later_categories: tuple[Column, ...] = ()  # those of a booster behind such a step

    @classmethod
    def of_width(cls, width: int) -> Self:
        return cls("arrays", tuple(map(Column, range(width))))

    @property
    def names(self) -> list[Any]:
        return [column.name for column in self.columns]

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
            by_name = {self.spelled(field.name): field for field in fields}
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

    def spelled(self, name: Any) -> Any:
        return re.sub(r"\s", "_", name) if self.has_underscores and isinstance(name, str) else name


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
