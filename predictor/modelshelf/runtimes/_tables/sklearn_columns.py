"""What a fitted scikit-learn model shows of its columns. It records their names and no types.

The types come from the steps that the columns reach: an encoder keeps its categories, a vectorizer
takes texts, and a booster knows its own.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from importlib import import_module
from typing import Any

import numpy

from ..._protocols.frames import Column
from .form import TableForm

_BOOSTERS = ("xgboost", "lightgbm", "catboost")  # Each has a module here, with `form_of`.
_TAKE_RECORDS = ("DictVectorizer", "FeatureHasher")
_FITTED_INSIDE = ("regressor_", "estimator_", "estimators_", "calibrated_classifiers_")


def form_of(estimator: Any) -> TableForm:
    first, *_ = steps = steps_of(estimator)
    if library := booster_library(first):
        form: TableForm = import_module(f".{library}", __package__).form_of(first)
        return form
    if _takes_texts(first):
        return TableForm("texts")
    if type(first).__name__ in _TAKE_RECORDS:
        return TableForm("records", _keys_of(first))
    is_function = hasattr(first, "inverse_func")  # a FunctionTransformer
    last = form_of(steps[-1]).columns if len(steps) > 1 and booster_library(steps[-1]) else ()
    later = tuple(column for column in last if column.dtype == "category")
    if names := _names(first):
        columns = _typed_columns(estimator, names)
        return TableForm("frames", columns, is_guess=is_function, later_categories=later)
    # For a function, that is only the length of the first row.
    width = None if is_function else getattr(first, "n_features_in_", None)
    if isinstance(width, int | numpy.integer):
        return TableForm.of_width(int(width))
    if any(map(_names, steps)):  # A step that hands on a frame was most likely given one.
        return TableForm("frames", is_guess=True, later_categories=later)
    return TableForm("anything", has_vectorizer=any(map(_takes_texts, steps)))


def steps_of(estimator: Any) -> list[Any]:
    """What the rows pass through, in order. A search counts as the model that it has found."""
    if isinstance(steps := getattr(estimator, "steps", None), list):
        used = [step for _, step in steps if step not in (None, "passthrough")]
        return [inner for step in used for inner in steps_of(step)] or [estimator]
    best = getattr(estimator, "best_estimator_", None)
    return [estimator] if best is None else steps_of(best)


def booster_library(estimator: Any) -> str | None:
    modules = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    return next((name for name in _BOOSTERS if name in modules), None)


def _typed_columns(estimator: Any, names: list[str]) -> tuple[Column, ...]:
    known: dict[str, Column] = {}
    unused: set[str] = set()
    # Any object may be among the steps. Without these hints, pandas chooses the types.
    with suppress(Exception):
        first = steps_of(estimator)[0]
        unused = _given_to(first, names, _drops) - _given_to(first, names, lambda p: not _drops(p))
        for column in _hints(steps_of(estimator), names):
            known.setdefault(column.name, column)
    return tuple(known.get(n, Column(n))._replace(is_required=n not in unused) for n in names)


def _hints(steps: list[Any], names: list[str]) -> Iterator[Column]:
    """Follows the columns through the steps, for as long as their values stay as they came."""
    step, *later = steps
    if booster_library(step):
        if len(columns := form_of(step).columns) == len(names):
            named = (
                column._replace(name=name) for name, column in zip(names, columns, strict=True)
            )
            yield from (column for column in named if column.dtype != "number")
    elif len(getattr(step, "categories_", ())) == len(names):
        yield from map(_encoded, names, step.categories_)
    elif getattr(step, "_preprocessor", None) is not None:  # of HistGradientBoosting
        yield from _hints([step._preprocessor], names)
    elif _takes_texts(step) and len(names) == 1:
        yield Column(names[0], "str")
    for part, own in _parts(step, names):
        yield from _hints(steps_of(part), own) if own else ()
    if later and type(step).__name__ == "SimpleImputer":
        missing = None if step.missing_values is None else numpy.nan
        yield from (column._replace(missing=missing) for column in _hints(later, names))
    elif later and (passed := _given_to(step, names, _changes_nothing)):
        # A ColumnTransformer puts its part's name in front of each column's.
        handed_on = [
            name if name in passed else name.partition("__")[2] for name in _names(later[0])
        ]
        yield from (c for c in _hints(later, handed_on) if c.name in passed) if handed_on else ()


def _parts(step: Any, names: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """The estimators to which this one hands its own columns, with the names of those."""
    for _, part, selector in getattr(step, "transformers_", ()):
        yield part, _selected(selector, names)
    for _, part in getattr(step, "transformer_list", ()):
        yield part, names
    for part in getattr(step, "named_estimators_", {}).values():
        yield part, names
    for attribute in _FITTED_INSIDE:
        part = getattr(step, attribute, None)
        part = part[0] if isinstance(part, list) else part
        part = part.estimator if attribute == "calibrated_classifiers_" and part else part
        if _names(part) == names:
            yield part, names


def _selected(selector: Any, names: list[str]) -> list[str]:
    """A ColumnTransformer picks a part's columns by names, positions, a mask or a slice."""
    if isinstance(selector, slice):
        start, stop = selector.start, selector.stop
        start = names.index(start) if isinstance(start, str) else start
        return names[start : names.index(stop) + 1 if isinstance(stop, str) else stop]
    chosen = numpy.atleast_1d(selector)
    return list(map(str, numpy.asarray(names)[chosen] if chosen.dtype.kind in "biu" else chosen))


def _given_to(step: Any, names: list[str], is_such: Callable[[Any], bool]) -> set[str]:
    """The columns that a ColumnTransformer gives to such parts."""
    parts = getattr(step, "transformers_", ())
    return {n for _, part, selector in parts if is_such(part) for n in _selected(selector, names)}


def _drops(part: Any) -> bool:
    return bool(part == "drop")


def _changes_nothing(part: Any) -> bool:
    """Once it is fitted, "passthrough" is a FunctionTransformer without a function."""
    return part == "passthrough" or (hasattr(part, "inverse_func") and part.func is None)


def _takes_texts(step: Any) -> bool:
    """A vectorizer with functions of the user's may as well take lists of tokens."""
    if not hasattr(step, "build_analyzer") or callable(step.analyzer):
        return False
    return not (step.tokenizer and (step.preprocessor or not step.lowercase))


def _keys_of(vectorizer: Any) -> tuple[Column, ...]:
    """A DictVectorizer has a feature `plan=free` for each text, and `age` for a number."""
    parts = (
        str(name).partition(vectorizer.separator)
        for name in getattr(vectorizer, "feature_names_", ())
    )
    types = {key: "str" if is_text else None for key, is_text, _ in parts}
    return tuple(Column(key, dtype, is_required=False) for key, dtype in types.items())


def _names(step: Any) -> list[str]:
    names = getattr(step, "feature_names_in_", None)
    return [] if names is None else list(map(str, names))


def _encoded(name: str, categories: Any) -> Column:
    values = categories.tolist() if categories.dtype.kind != "M" else []
    given = [value for value in values if value is not None and value == value]
    if categories.dtype.kind == "M" or any(hasattr(value, "to_datetime64") for value in given):
        return Column(name, "datetime")
    if given and all(type(value) in (date, bool) for value in given):
        return Column(name, type(given[0]).__name__)
    column = Column(name, missing=None if None in values else numpy.nan)
    if given and all(isinstance(value, str) for value in given):
        return column._replace(dtype="str")
    return column._replace(dtype="number") if categories.dtype.kind in "iuf" else column
