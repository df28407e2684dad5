"""Calls a table model's methods on the table that it was trained on."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy

from modelshelf_sidecar.contract.errors import BadRequest

from ..._protocols.arrays import dtype_named
from ..._protocols.payloads import Rows, is_column, is_frame
from ..._protocols.signature import Call, Method, Signature, Spec
from .._base import RuntimeModel
from .conversion import guesses_for
from .form import TableForm

Methods = Mapping[str | None, Callable[..., Any]]

# The arguments of the libraries' methods that change the answer and nothing else, with their types.
_PARAMETERS: dict[str, Any] = {
    **dict.fromkeys(["return_std", "return_cov", "output_margin", "raw_score", "pred_leaf"], bool),
    **dict.fromkeys(
        ["pred_contrib", "pred_contribs", "approx_contribs", "pred_interactions"], bool
    ),
    **dict.fromkeys(["start_iteration", "num_iteration", "ntree_start", "ntree_end"], int),
    "strict_shape": bool,
    "iteration_range": tuple[int, int],
    "prediction_type": str,
}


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
        self.model, self._form = model, form
        self._methods = {name: _within_thread_limit(method) for name, method in methods.items()}
        last_step = model if last_step is None else last_step
        described = {
            name: Method(
                _parameters(method, getattr(last_step, name or "predict", None)),
                (outputs or {}).get(name) or _output(model, last_step, name),
            )
            for name, method in methods.items()
        }
        self._signature = Signature(
            "table", form.specs(), methods=described, never_tags=frozenset(_PARAMETERS)
        )

    def _predict(self, input: Any, call: Call) -> Any:
        for table in guesses_for(self._form, input):
            try:
                return self._run(table, call)
            except BadRequest:
                raise
            except (ValueError, TypeError, AttributeError, LookupError) as error:
                refusal = error
        raise refusal

    def _run(self, table: Any, call: Call) -> Any:
        parameters = {name: _checked(name, value) for name, value in call.parameters.items()}
        return self._methods[call.method](table, **parameters)

    def _batch(self, items: list[Any], call: Call) -> list[Any]:
        """An item is one example or several rows. Those of one type run as one table."""
        are_single = list(map(self._is_one_example, items))
        inputs = [
            [self._row(item)] if is_single else item.input if isinstance(item, Rows) else item
            for item, is_single in zip(items, are_single, strict=True)
        ]
        answers = self._run_joined(inputs, call) if len(inputs) > 1 else {}
        for index, input in enumerate(inputs):
            if index not in answers:
                answers[index] = self._predict(input, call)
        return [_first_row(answers[i]) if one else answers[i] for i, one in enumerate(are_single)]

    def _run_joined(self, inputs: list[Any], call: Call) -> dict[int, Any]:
        """By position, the answers for the inputs that could run together with another."""
        groups: defaultdict[object, dict[int, Any]] = defaultdict(dict)
        for index, input in enumerate(inputs):
            table = next(guesses_for(self._form, input))
            groups[_type_of(table) or index][index] = table
        answers: dict[int, Any] = {}
        for group in (group for group in groups.values() if len(group) > 1):
            ends = numpy.cumsum(list(map(len, group.values())))
            output = self._run(_joined(list(group.values())), call)
            if isinstance(output, numpy.ndarray) and output.shape[:1] == (ends[-1],):
                # As copies, since a view would hand each caller the others' answers too.
                answers.update(
                    zip(group, map(numpy.copy, numpy.split(output, ends[:-1])), strict=True)
                )
        return answers

    def _is_one_example(self, item: Any) -> bool:
        if isinstance(item, Mapping):
            takes_columns = self._form.has_names and self._form.takes != "records"
            return not (takes_columns and all(map(is_column, item.values())))
        if isinstance(item, list | tuple) and item:
            is_flat = not (isinstance(item[0], Mapping) or is_column(item[0]))
            return is_flat and self._form.takes != "texts"
        return isinstance(item, str) or (
            getattr(item, "ndim", 0) == 1 and self._form.takes != "texts"
        )

    def _row(self, item: Any) -> Any:
        """A row of a frame goes by its names, if those are the model's."""
        is_named = hasattr(item, "iloc") and self._form.has_names and self._form.names[0] in item
        return item.to_dict() if is_named else item


def _within_thread_limit(method: Any) -> Any:
    """CatBoost does not read OpenMP's limit, and takes all cores unless each call says."""
    is_catboost = str(getattr(method, "__module__", "")).startswith("catboost")
    limit = os.environ.get("OMP_NUM_THREADS", "").lstrip("0")
    if is_catboost and limit.isdecimal() and "thread_count" in inspect.signature(method).parameters:
        return partial(method, thread_count=int(limit))
    return method


def _checked(name: str, value: Any) -> Any:
    try:
        return msgspec.convert(value, _PARAMETERS[name]) if value is not None else None
    except msgspec.ValidationError as error:
        raise BadRequest(f"the parameter {name} cannot be {value!r:.40}: {error}") from None


def _first_row(output: Any) -> Any:
    """Of each part, if the output has several, as with `return_std`."""
    if isinstance(output, tuple) or (isinstance(output, list) and len(output) > 1):
        return type(output)(map(_first_row, output))
    return getattr(output, "iloc", output)[0]


def _type_of(table: Any) -> object:
    """Equal for tables that can be joined with no value changed. None for all others."""
    if isinstance(table, numpy.ndarray) and table.ndim:
        return table.dtype, table.shape[1:]
    if is_frame(table) and type(table.index).__name__ == "RangeIndex":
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
    return frozenset(_PARAMETERS.keys() & arguments) | (
        _parameters(inner, None) if hands_on else set()
    )


def _output(model: Any, last_step: Any, method: str | None) -> Spec:
    is_single = type(last_step).__module__.startswith("xgboost")
    floats = numpy.dtype("float32" if is_single else "float64")
    classes = getattr(model, "classes_", None)
    if not (isinstance(classes, numpy.ndarray) and len(classes)):
        is_wide = method not in (None, "predict", "score_samples")
        return Spec(floats, (-1, -1) if is_wide else (-1,))
    if method in (None, "predict"):
        is_nested = type(last_step).__module__.startswith("catboost") and len(classes) > 2
        labels = dtype_named(numpy.asarray(classes.tolist()).dtype.name)
        return Spec(labels, (-1, 1) if is_nested else (-1,))
    is_flat = method == "decision_function" and len(classes) == 2
    return Spec(floats, (-1,) if is_flat else (-1, -1 if method == "transform" else len(classes)))
