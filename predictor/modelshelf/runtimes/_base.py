"""What the runtimes give."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Spec(NamedTuple):
    """Of one tensor."""

    dtype: Any  # NumPy's
    shape: tuple[int, ...] | None  # -1 for a length that can vary
    as_bytes: bool = False  # Its texts are to be encoded.

    @classmethod
    def of(cls, dtype: Any, lengths: Iterable[object] | None, as_bytes: bool = False) -> "Spec":
        """Libraries write a length that can vary as None, a name or a symbol."""
        fixed = None if lengths is None else tuple(n if type(n) is int else -1 for n in lengths)
        return cls(dtype, fixed, as_bytes)


class Model(ABC):
    """Called with one input. All else is passed on to the library's own object, `model`."""

    model: Any
    _batching: tuple[int, float] | None = None  # its own size and delay, if it names them
    _inputs: Mapping[str, Spec] = {}  # as far as it tells of them
    _outputs: Mapping[str, Spec] = {}
    _takes_bodies = False  # It reads a request's bytes itself.

    @abstractmethod
    def __call__(self, input: Any) -> Any: ...

    @abstractmethod
    def _batch(self, items: list[Any]) -> list[Any]:
        """One answer for each item."""

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # It is not set yet, as during a copy.
            raise AttributeError(name)
        return getattr(self.model, name)


def run_batch(model: Any, items: list[Any], built_in: bool) -> Any:
    if isinstance(model, Model):
        return model._batch(items)
    if built_in:  # A pipeline is handed out as it is, so it has no `_batch`.
        from . import _transformers

        return _transformers.batch(model, items)
    return model(items)
