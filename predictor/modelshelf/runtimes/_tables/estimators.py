"""Any object with the methods of scikit-learn, and what it shows of the table it was trained on."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._protocols.frames import Column
from .._base import PREDICTION_METHODS
from .form import TableForm
from .model import Methods, TableModel

_BOOSTERS = ("xgboost", "lightgbm", "catboost")  # Each has a module here, with `form_of`.
_TAKE_RECORDS = ("DictVectorizer", "FeatureHasher")
_FITTED_INSIDE = ("best_estimator_", "regressor_", "estimator_", "calibrated_classifiers_")


def table_model(estimator: Any, settings: ModelSettings, also: str | None) -> TableModel:
    """`also` is a method to offer besides the usual ones."""
    methods = methods_of(estimator, also)
    if None not in methods and not settings.method:
        raise InvalidModel(
            f"{settings.file} holds a {type(estimator).__name__}, which has no method 'predict': "
            "in modelshelf.yaml, name the model's file with `file`, or another `method`"
        )
    form = form_of(estimator).declared(settings)
    return TableModel(estimator, methods, form, _steps(estimator)[-1])


class LoadersTable(TableModel):
    """An estimator that a loader returned, which `use` hands out as it is."""

    def __init__(self, estimator: Any, also: str | None) -> None:
        super().__init__(estimator, methods_of(estimator, also), form_of(estimator))

    @property
    def _exposed(self) -> Any:
        return self.model


def methods_of(estimator: Any, also: str | None = None) -> Methods:
    names = filter(None, (*PREDICTION_METHODS, also))
    methods: dict[str | None, Any] = {
        name: method for name in names if callable(method := getattr(estimator, name, None))
    }
    if _library(estimator) == "xgboost" and type(estimator).__name__ == "Booster":
        methods["predict"] = import_module(".xgboost", __package__).predictor_of(estimator)
    if _library(estimator) == "lightgbm":
        methods = import_module(".lightgbm", __package__).with_categories(estimator, methods)
    return {None: methods["predict"], **methods} if "predict" in methods else methods


def form_of(estimator: Any) -> TableForm:
    steps = _steps(estimator)
    if library := _library(steps[0]):
        form: TableForm = import_module(f".{library}", __package__).form_of(steps[0])
        return form
    if _takes_texts(steps[0]):
        return TableForm("texts")
    if type(steps[0]).__name__ in _TAKE_RECORDS:
        return TableForm("records")
    names = _names(steps[0])
    if names:
        known, unused = {}, set()
        with suppress(
            Exception
        ):  # Without these hints, a column has the type that pandas gives it.
            unused = _dropped(steps[0], names)
            known = {column.name: column for column in reversed(list(_columns(estimator, names)))}
        columns = (known.get(n, Column(n))._replace(is_required=n not in unused) for n in names)
        return TableForm("frames", tuple(columns))
    if isinstance(width := getattr(steps[0], "n_features_in_", None), int | numpy.integer):
        return TableForm.of_width(int(width))
    # A step of the user's own that hands on a frame was most likely given one.
    if any(map(_names, steps)):
        return TableForm("frames")
    return TableForm("anything", has_vectorizer=any(map(_takes_texts, steps)))


def _takes_texts(step: Any) -> bool:
    """A vectorizer with functions of the user's may as well take lists of tokens."""
    if not hasattr(step, "build_analyzer") or callable(step.analyzer):
        return False
    return not (step.tokenizer and (step.preprocessor or not step.lowercase))


def _library(estimator: Any) -> str | None:
    modules = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    return next((name for name in _BOOSTERS if name in modules), None)


def _steps(estimator: Any) -> list[Any]:
    """What the rows pass through, in order. A search or a wrapper counts as what it has fitted."""
    if isinstance(steps := getattr(estimator, "steps", None), list):
        used = [step for _, step in steps if step not in (None, "passthrough")]
        return [inner for step in used for inner in _steps(step)] or [estimator]
    best = getattr(estimator, "best_estimator_", None)
    return [estimator] if best is None else _steps(best)


def _names(step: Any) -> list[str]:
    names = getattr(step, "feature_names_in_", None)
    return [] if names is None else list(map(str, names))


def _columns(estimator: Any, names: list[str]) -> Iterator[Column]:
    """What each step shows of the type of the columns with these names. The first counts."""
    for step in _steps(estimator):
        names = [
            name.rpartition("__")[2] if name not in names else name for name in _names(step)
        ] or names
        if library := _library(step):
            form = import_module(f".{library}", __package__).form_of(step)
            typed = zip(names, form.columns, strict=False) if _names(step) or form.has_names else ()
            yield from (c._replace(name=n) for n, c in typed if c.dtype != "number")
        elif len(getattr(step, "categories_", ())) == len(names) > 0:
            yield from map(_encoded, names, step.categories_)
        elif _takes_texts(step) and len(names) == 1:
            yield Column(names[0], "str")
        for inner, own in _inside(step, names):
            yield from _columns(inner, own)
        if type(step).__name__ != "SimpleImputer":  # After any other, a name may mean other values.
            passed = _passed_through(step, names)
            if not passed:
                return
            yield from (c for c in _columns_after(estimator, step) if c.name in passed)
            return


def _columns_after(estimator: Any, step: Any) -> Iterator[Column]:
    steps = _steps(estimator)
    return _columns(steps[-1], []) if len(steps) > 1 and steps[-2] is step else iter(())


def _inside(step: Any, names: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """The estimators to which this one hands its own columns, with the names of those."""
    for _, inner, chosen in getattr(step, "transformers_", ()):
        yield inner, _chosen(chosen, names)
    for _, inner in getattr(step, "transformer_list", ()):
        yield inner, names
    for inner in list(getattr(step, "named_estimators_", {}).values()):
        yield inner, names
    for attribute in _FITTED_INSIDE:
        inner = getattr(step, attribute, None)
        inner = getattr(inner[0], "estimator", None) if isinstance(inner, list) and inner else inner
        if inner is not None and _names(inner) == names:
            yield inner, names


def _chosen(selector: Any, names: list[str]) -> list[str]:
    """The columns that a ColumnTransformer gives to one of its parts."""
    if isinstance(selector, slice):
        ends = [
            names.index(e) if isinstance(e, str) else e for e in (selector.start, selector.stop)
        ]
        return names[ends[0] : ends[1] + 1 if isinstance(selector.stop, str) else ends[1]]
    chosen = numpy.atleast_1d(numpy.asarray(selector))
    if not names or chosen.dtype.kind not in "biu":
        return list(map(str, chosen))
    return [str(name) for name in numpy.asarray(names)[chosen]]


def _parts(step: Any, names: list[str], is_wanted: Any) -> set[str]:
    parts = getattr(step, "transformers_", ())
    return {n for _, inner, chosen in parts if is_wanted(inner) for n in _chosen(chosen, names)}


def _passed_through(step: Any, names: list[str]) -> set[str]:
    def changes_nothing(inner: Any) -> bool:
        return inner == "passthrough" or (hasattr(inner, "inverse_func") and inner.func is None)

    return _parts(step, names, changes_nothing)


def _dropped(step: Any, names: list[str]) -> set[str]:
    dropped = _parts(step, names, lambda inner: inner == "drop")
    return dropped - _parts(step, names, lambda inner: inner != "drop")


def _encoded(name: str, categories: Any) -> Column:
    values = categories.tolist() if categories.dtype.kind != "M" else []
    given = [value for value in values if value is not None and value == value]
    if categories.dtype.kind == "M" or any(hasattr(value, "to_datetime64") for value in given):
        return Column(name, "datetime")
    column = Column(name, missing=None if None in values else numpy.nan)
    if given and all(isinstance(value, str) for value in given):
        return column._replace(dtype="str")
    return column._replace(dtype="number") if categories.dtype.kind in "iuf" else column
