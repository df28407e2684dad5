"""Models over tensors, and how their items are stacked into a batch and split again."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.arrays import cast
from .._protocols.payloads import Rows
from .._protocols.signature import Call, Signature, Spec
from ._base import RuntimeModel

Tensors = dict[Any, Any]  # a call's inputs, by name or by position


class TensorModel(RuntimeModel):
    """An item is one example, without the batch's dimension.

    Where the model says what rank it takes, an item that has that rank counts as rows of a batch.
    """

    _signature = Signature("tensors")
    _has_split_one = False

    @abstractmethod
    def _tensors(self, input: Any, call: Call) -> Tensors: ...

    @abstractmethod
    def _run(self, tensors: Tensors, call: Call) -> Any: ...

    @abstractmethod
    def _rank(self, key: str | int, call: Call) -> int | None: ...

    def _configure(self, settings: ModelSettings) -> None:
        super()._configure(settings)
        columns = [field.name for field in settings.inputs if field.name and field.shape is None]
        if len(required := self._signature.required) <= 1 and columns != required:
            self._signature = replace(self._signature, columns=tuple(columns))

    def _predict(self, input: Any, call: Call) -> Any:
        return self._run(self._tensors(self._joined(input), call), call)

    def _joined(self, input: Any) -> Any:
        """Named columns as the model's one tensor, in the order that it was trained on."""
        columns = self._signature.columns
        tensors = self._signature.inputs.keys() - columns
        if not (columns and hasattr(input, "keys")) or any(name in input for name in tensors):
            return input
        if missing := [name for name in columns if name not in input]:
            raise BadRequest(f"the column {missing[0]!r} is missing: it takes {list(columns)}")
        values = [numpy.asarray(input[name], object) for name in columns]
        return numpy.stack([v.ravel() if v.ndim else v for v in values], axis=-1).tolist()

    def _batch(self, items: list[Any], call: Call) -> list[Any]:
        groups: defaultdict[tuple[bool, object], dict[int, Tensors]] = defaultdict(dict)
        for index, item in enumerate(items):
            in_rows = isinstance(item, Rows)
            tensors = self._tensors(self._joined(item.input if in_rows else item), call)
            groups[in_rows, tuple(map(_form, tensors.items()))][index] = tensors
        answers: dict[int, Any] = {}
        for (in_rows, _), group in groups.items():
            outputs = self._run_alike([*group.values()], in_rows, call)
            answers.update(zip(group, outputs, strict=True))
        return [answers[index] for index in range(len(items))]

    def _run_alike(self, items: list[Tensors], in_rows: bool, call: Call) -> list[Any]:
        keys = _to_stack(items[0])
        are_rows = in_rows or all(items[0][key].ndim == self._rank(key, call) for key in keys)
        if not keys or (are_rows and len(items) == 1):
            return [self._run(item, call) for item in items]
        if len(items) > 1 and not self._has_split_one:
            # Checks that the output has a row for each item. At one size it may do so by chance.
            self._run_stacked(items[:1], are_rows, call)
            self._has_split_one = True
        return self._run_stacked(items, are_rows, call)

    def _run_stacked(self, items: list[Tensors], are_rows: bool, call: Call) -> list[Any]:
        first = items[0]
        batch = {key: self._stack([item[key] for item in items]) for key in _to_stack(first)}
        if not are_rows:
            return self._split(self._run(first | batch, call), (len(items),))
        rows = len(first[next(iter(batch))])
        flat = {key: tensor.reshape(-1, *tensor.shape[2:]) for key, tensor in batch.items()}
        return self._split(self._run(first | flat, call), (len(items), rows))

    def _split(self, output: Any, shape: tuple[int, ...]) -> list[Any]:
        """Each caller's part of an output. `shape` is the callers, and the rows of each if any."""
        count, total = shape[0], math.prod(shape)
        if output is None:
            return [None] * count
        if isinstance(output, list) and len(output) == total and all(map(_is_row, output)):
            output = numpy.array(output)  # such as ONNX's dict of probabilities for each row
            return list(output.reshape(shape).tolist())
        if isinstance(output, Mapping):
            parts = zip(*(self._split(value, shape) for value in output.values()), strict=True)
            return [dict(zip(output, part, strict=True)) for part in parts]
        if isinstance(output, tuple | list):
            make = list if isinstance(output, list) else getattr(output, "_make", tuple)
            return list(map(make, zip(*(self._split(v, shape) for v in output), strict=True)))
        if tuple(getattr(output, "shape", ())[:1]) == (total,):
            return self._unstack(output.reshape(*shape, *output.shape[1:]))
        raise InvalidModel(
            f"the model's output has no first dimension of {total}, so it cannot be split between "
            "a batch's callers: turn batching off, or split it in a loader="
        )

    def _stack(self, tensors: list[Any]) -> Any:
        return numpy.stack(tensors)

    def _unstack(self, tensor: Any) -> list[Any]:
        """As copies, since a view would hand each caller the others' answers too."""
        return [row.copy() for row in tensor] if tensor.ndim > 1 else list(tensor)


class SpecifiedModel(TensorModel):
    """It names and types its inputs. It gives its one output, or a dict of them by name."""

    def _specify(self, inputs: Mapping[str, Spec], outputs: Mapping[str, Spec]) -> None:
        self._signature = Signature("tensors", inputs, outputs, names_outputs=True)

    @abstractmethod
    def _run_named(self, tensors: Tensors, call: Call) -> dict[str, Any]: ...

    def _inputs_of(self, call: Call) -> Mapping[str, Spec]:
        return self._signature.inputs

    def _tensors(self, input: Any, call: Call) -> Tensors:
        specs = self._inputs_of(call)
        required = {name for name, spec in specs.items() if spec.is_required}
        if len(required) > 1 and hasattr(input, "iloc"):  # a frame, with a column for each input
            input = {name: input[name].to_numpy() for name in specs if name in input}
        given, names = by_name_or_position(input), list(specs)
        if given.keys() == set(range(len(given))) and len(given) <= len(names):
            given = dict(zip(names, given.values(), strict=False))
        if not required <= given.keys() <= set(names):
            raise BadRequest(f"the model takes a dict of {names}, and was given {list(given)}")
        return {
            name: self._value(name, given[name], specs[name]) for name in names if name in given
        }

    def _value(self, name: str, value: Any, spec: Spec) -> Any:
        return cast(name, value, spec)

    def _run(self, tensors: Tensors, call: Call) -> Any:
        specs = self._inputs_of(call)
        outputs = self._run_named({n: _as_column(t, specs[n]) for n, t in tensors.items()}, call)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _rank(self, key: str | int, call: Call) -> int | None:
        return len(self._inputs_of(call)[str(key)].shape or ()) or None


def _as_column(tensor: Any, spec: Spec) -> Any:
    """Converters give each column of a table the shape [N, 1], and rows give it the shape [N]."""
    is_column = (spec.shape or ())[1:] == (1,) and getattr(tensor, "ndim", None) == 1
    return tensor.reshape(-1, 1) if is_column else tensor


def by_name_or_position(input: Any) -> Tensors:
    """A mapping has inputs by name, and a tuple of arrays by position. All else is one input."""
    if isinstance(input, Mapping):
        return dict(input)
    if isinstance(input, tuple) and not any(isinstance(part, int | float) for part in input):
        return dict(enumerate(input))
    return {0: input}


def _to_stack(tensors: Tensors) -> list[Any]:
    return [key for key, value in tensors.items() if hasattr(value, "shape")]


def _form(entry: tuple[Any, Any]) -> object:
    """Equal for inputs that can share a batch: tensors that stack, and the same other values."""
    key, value = entry
    if hasattr(value, "shape"):
        return key, type(value), value.shape, value.dtype
    return key, repr(value) if isinstance(value, str | int | float | None) else id(value)


def _is_row(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(v, int | float) for v in value.values())
