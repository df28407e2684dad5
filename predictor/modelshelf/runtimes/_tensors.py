"""Models over tensors, and how their items are stacked into a batch and split again."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from ._base import Kind, RuntimeModel, Spec

Tensors = dict[Any, Any]  # a call's inputs, by name or by position


@dataclass(frozen=True)
class Rows:
    """An item of a batch that is known to have a batch's dimension of its own."""

    input: Any


class TensorModel(RuntimeModel):
    """An item is one example, without the batch's dimension.

    Where the model says what rank it takes, an item that has that rank counts as rows of a batch.
    """

    _kind: Kind = "tensors"
    _has_split_one = False

    @abstractmethod
    def _tensors(self, input: Any) -> Tensors: ...

    @abstractmethod
    def _run(self, tensors: Tensors) -> Any: ...

    @abstractmethod
    def _rank(self, key: str | int) -> int | None: ...

    def __call__(self, input: Any) -> Any:
        return self._run(self._tensors(input))

    def _batch(self, items: list[Any]) -> list[Any]:
        groups: defaultdict[tuple[bool, object], dict[int, Tensors]] = defaultdict(dict)
        for index, item in enumerate(items):
            in_rows = isinstance(item, Rows)
            tensors = self._tensors(item.input if in_rows else item)
            form = tuple((key, type(t), t.shape, t.dtype) for key, t in tensors.items())
            groups[in_rows, form][index] = tensors
        answers: dict[int, Any] = {}
        for (in_rows, _), group in groups.items():
            answers.update(zip(group, self._run_alike([*group.values()], in_rows), strict=True))
        return [answers[index] for index in range(len(items))]

    def _run_alike(self, items: list[Tensors], in_rows: bool) -> list[Any]:
        are_rows = in_rows or all(
            tensor.ndim == self._rank(key) for key, tensor in items[0].items()
        )
        if are_rows and len(items) == 1:
            return [self._run(items[0])]
        if len(items) > 1 and not self._has_split_one:
            # An output may have a batch's length by chance, but not the lengths of two batches.
            self._run_stacked(items[:1], are_rows)
            self._has_split_one = True
        return self._run_stacked(items, are_rows)

    def _run_stacked(self, items: list[Tensors], are_rows: bool) -> list[Any]:
        batch = {key: self._stack([item[key] for item in items]) for key in items[0]}
        if not are_rows:
            return self._split(self._run(batch), (len(items),))
        rows = len(next(iter(items[0].values())))
        flat = {key: tensor.reshape(-1, *tensor.shape[2:]) for key, tensor in batch.items()}
        return self._split(self._run(flat), (len(items), rows))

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

    _may_leave_out = False

    @abstractmethod
    def _run_named(self, tensors: Tensors) -> dict[str, Any]: ...

    def _tensors(self, input: Any) -> Tensors:
        given, names = by_name_or_position(input), list(self._inputs)
        if given.keys() == set(range(len(given))) and len(given) <= len(names):
            given = dict(zip(names, given.values(), strict=False))
        if given.keys() - names or (len(given) < len(names) and not self._may_leave_out):
            raise BadRequest(f"the model takes a dict of {names}, and was given {list(given)}")
        return {
            name: cast(name, given[name], self._inputs[name]) for name in names if name in given
        }

    def _run(self, tensors: Tensors) -> Any:
        outputs = self._run_named(tensors)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _rank(self, key: str | int) -> int | None:
        return len(self._inputs[str(key)].shape or ()) or None


def cast(name: str, value: Any, spec: Spec) -> Any:
    wanted = spec.dtype
    with suppress(ValueError, TypeError, OverflowError):
        if wanted.kind == "O" and spec.as_bytes:  # As objects, since NumPy's texts lose a last NUL.
            return numpy.vectorize(_bytes, [object])(numpy.asarray(value, object))
        array = numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind == "f" and wanted == "uint64" and isinstance(value, list):
            # NumPy makes floats of whole numbers on both sides of 2**63.
            exact = numpy.asarray(value, object)
            array = exact.astype(wanted) if all(type(n) is int for n in exact.flat) else array
        if array.dtype.kind in "biuf" or wanted.kind == "O":
            cast = array.astype(wanted, copy=False)
            if cast is array or wanted.kind not in "biu" or numpy.array_equal(cast, array):
                return cast
    raise BadRequest(f"the input {name!r} takes {wanted}, which cannot hold {value!r:.80}")


def _bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else b"" + text


def by_name_or_position(input: Any) -> Tensors:
    """A mapping has inputs by name, and a tuple of arrays by position. All else is one input."""
    if isinstance(input, Mapping):
        return dict(input)
    if isinstance(input, tuple) and not any(isinstance(part, int | float) for part in input):
        return dict(enumerate(input))
    return {0: input}


def _is_row(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(v, int | float) for v in value.values())
