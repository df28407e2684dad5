"""What the runtimes give."""

from abc import ABC, abstractmethod
from typing import Any


class Model(ABC):
    """Called with one input. All else is passed on to the library's own object, `model`."""

    model: Any
    _batching: tuple[int, float] | None = None  # its own size and delay, if it names them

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
