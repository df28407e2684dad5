"""Calls a table model's methods on the table that it was trained on."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from ..._protocols.arrays import dtype_named
from ..._protocols.frames import with_dates
from ..._protocols.payloads import Rows
from ..._protocols.signature import Call, Method, Signature, Spec
from .._base import RuntimeModel
from .conversion import table_for
from .form import TableForm

Methods = Mapping[str | None, Callable[..., Any]]

# The arguments of the libraries' methods that change the answer and nothing else.
_PARAMETERS = frozenset(
    {"return_std", "return_cov", "output_margin", "iteration_range", "pred_contribs", "pred_leaf"}
    | {"raw_score", "start_iteration", "num_iteration", "pred_contrib"}
    | {"prediction_type", "ntree_start", "ntree_end"}
)


class TableModel(RuntimeModel):
    def __init__(
        self,
        model: Any,
        methods: Methods,
        form: TableForm,
        last_step: Any = None,
        outputs: Mapping[str | None, Spec] | None = None,
    ) -> None:
        """`methods[None]` is the plain call. `last_step` is what gives a pipeline's answers."""
        self.model, self._methods, self._form = model, methods, form
        last_step = model if last_step is None else last_step
        described = {
            name: Method(
                _parameters(method, getattr(last_step, name or "predict", None)),
                (outputs or {}).get(name) or _output(model, last_step, name),
            )
            for name, method in methods.items()
        }
        self._signature = Signature("table", form.specs(), methods=described)

    def _predict(self, input: Any, call: Call) -> Any:
        return self._run(table_for(self._form, input), call)

    def _run(self, table: Any, call: Call) -> Any:
        method = self._methods[call.method]
        try:
            return method(table, **call.parameters)
        except (ValueError, TypeError, AttributeError):
            # JSON has no dates, and most models do not record which columns were dates.
            if not hasattr(table, "assign") or (table := with_dates(table)) is None:
                raise
        return method(table, **call.parameters)

    def _batch(self, items: list[Any], call: Call) -> list[Any]:
        """An item is one example or several rows. Those of one type run as one table."""
        are_single = [self._is_one_example(item) for item in items]
        tables = [
            table_for(self._form, item.input if isinstance(item, Rows) else [item] if one else item)
            for item, one in zip(items, are_single, strict=True)
        ]
        groups = defaultdict(list)
        for index, table in enumerate(tables):
            groups[_type_of(table) or index].append(index)
        answers: dict[int, Any] = {}
        for group in groups.values():
            answers.update(
                zip(group, self._run_joined([tables[i] for i in group], call), strict=True)
            )
        return [_first_row(answers[i]) if one else answers[i] for i, one in enumerate(are_single)]

    def _run_joined(self, tables: list[Any], call: Call) -> list[Any]:
        if len(tables) > 1:
            lengths, output = list(map(len, tables)), self._run(_joined(tables), call)
            if isinstance(output, numpy.ndarray) and output.shape[:1] == (sum(lengths),):
                # As copies, since a view would hand each caller the others' answers too.
                return [part.copy() for part in numpy.split(output, numpy.cumsum(lengths)[:-1])]
        return [self._run(table, call) for table in tables]

    def _is_one_example(self, item: Any) -> bool:
        if isinstance(item, Mapping):
            return not any(numpy.ndim(value) for value in item.values())
        if isinstance(item, list | tuple) and item:
            is_flat = not isinstance(item[0], Mapping) and not numpy.ndim(item[0])
            return is_flat and self._form.takes != "texts"
        return isinstance(item, str) or (isinstance(item, numpy.ndarray) and item.ndim == 1)


def _first_row(output: Any) -> Any:
    """Of each part, if the output has several, as with `return_std`."""
    if isinstance(output, tuple) or (isinstance(output, list) and len(output) > 1):
        return type(output)(map(_first_row, output))
    return getattr(output, "iloc", output)[0]


def _type_of(table: Any) -> object:
    """Equal for tables that can be joined with no value changed. None for all others."""
    if isinstance(table, numpy.ndarray) and table.ndim:
        return table.dtype, table.shape[1:]
    if hasattr(table, "iloc") and table.ndim == 2:
        kinds = table.dtypes.items()
        return tuple((name, str(kind), *getattr(kind, "categories", ())) for name, kind in kinds)
    return "list" if isinstance(table, list) else None


def _joined(tables: list[Any]) -> Any:
    if isinstance(tables[0], list):
        return [row for table in tables for row in table]
    if isinstance(tables[0], numpy.ndarray):
        return numpy.concatenate(tables)
    import pandas

    return pandas.concat(tables, ignore_index=True)


def _parameters(method: Any, inner: Any) -> frozenset[str]:
    """A method that takes any keyword hands them on to `inner`."""
    try:
        arguments = inspect.signature(method).parameters
    except (TypeError, ValueError):
        return frozenset()
    hands_on = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return _PARAMETERS.intersection(arguments) | (_parameters(inner, None) if hands_on else set())


def _output(model: Any, last_step: Any, method: str | None) -> Spec:
    is_single = type(last_step).__module__.startswith("xgboost")
    floats = numpy.dtype("float32" if is_single else "float64")
    classes = getattr(model, "classes_", None)
    if not (isinstance(classes, numpy.ndarray) and len(classes)):
        is_wide = method not in (None, "predict", "score_samples")
        return Spec(floats, (-1, -1) if is_wide else (-1,))
    if method in (None, "predict"):
        is_column = type(last_step).__module__.startswith("catboost") and len(classes) > 2
        labels = dtype_named(numpy.asarray(classes.tolist()).dtype.name)
        return Spec(labels, (-1, 1) if is_column else (-1,))
    is_flat = method == "decision_function" and len(classes) == 2
    return Spec(floats, (-1,) if is_flat else (-1, -1 if method == "transform" else len(classes)))
