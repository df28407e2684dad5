"""Casts what a caller sent to a model's type, and refuses it if that would change a value."""

import reprlib
from contextlib import suppress
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest

from .signature import Spec

_TEXTS = (str, bytes, numpy.str_, numpy.bytes_)
_MAX_DIMENSIONS = 65  # NumPy refuses more.


def cast(name: str, value: Any, spec: Spec) -> Any:
    """Among floats, None is a missing value, and so becomes NaN."""
    wanted = spec.dtype
    value = value.detach().cpu() if hasattr(value, "detach") else value
    with suppress(ValueError, TypeError, OverflowError, RuntimeError):
        if wanted.kind == "O":  # As objects, since NumPy's texts lose a last NUL.
            convert = _bytes if spec.as_bytes else _text
            return numpy.vectorize(convert, [object])(numpy.asarray(value, object))
        array = as_array(value)
        if array.dtype.kind == "O" and all(map(_is_number_or_none, array.flat)):
            array = array.astype(float) if wanted.kind == "f" else numpy.asarray(array.tolist())
        if array.dtype.kind == "f" and wanted == "uint64" and isinstance(value, list):
            # NumPy makes floats of whole numbers on both sides of 2**63.
            exact = numpy.asarray(value, object)
            array = exact.astype(wanted) if all(type(n) is int for n in exact.flat) else array
        if array.dtype.kind in "biuf":
            with numpy.errstate(invalid="ignore", over="ignore"):
                cast = array.astype(wanted, copy=False)
            if cast is array or _is_same(cast, array):
                return cast
    holds = "texts" if wanted.kind == "O" else wanted
    raise BadRequest(
        f"the input {name!r} takes {holds}, which cannot hold {reprlib.repr(value):.80}"
    )


def as_array(value: Any) -> Any:
    """Texts stay objects. NumPy would pad each to the longest, and turn numbers into texts."""
    level = [value]
    for _ in range(_MAX_DIMENSIONS):
        if not (kinds := set(map(type, level))).isdisjoint(_TEXTS):
            array = numpy.asarray(value, object)
            if any(type(item) in (list, tuple) for item in array.flat):
                raise ValueError("the lists differ in length")  # as NumPy does for numbers
            return array
        if kinds.isdisjoint((list, tuple)):
            break
        level = [item for part in level if type(part) in (list, tuple) for item in part]
    return numpy.asarray(value)


def dtype_named(name: str | None) -> Any:
    """NumPy's type of that name. Texts, and all that NumPy lacks, are objects."""
    is_number = name in numpy.sctypeDict and numpy.dtype(name).kind in "biufc"
    return numpy.dtype(name if is_number else object)


def _is_same(cast: Any, array: Any) -> bool:
    """A float may be rounded, but not to infinity."""
    if cast.dtype.kind in "biu":
        return bool(numpy.array_equal(cast, array))
    return bool(numpy.array_equal(numpy.isinf(cast), numpy.isinf(array)))


def _is_number_or_none(value: object) -> bool:
    return value is None or isinstance(value, int | float | numpy.number)


def _bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else b"" + text


def _text(text: str | bytes) -> str:
    return text.decode() if isinstance(text, bytes) else "" + text
