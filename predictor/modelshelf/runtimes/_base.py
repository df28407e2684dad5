"""What the runtimes give: a model that can be called, and a description of it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from .._sidecar.lease import Lease

# What a model takes: named tensors, the rows of a table, what a transformers pipeline does, a
# request's body as a TorchServe handler does, or something that only its loader's author knows.
Kind = Literal["tensors", "table", "pipeline", "handler", "other"]


class Spec(NamedTuple):
    """The type and shape of one tensor."""

    dtype: Any  # NumPy's
    shape: tuple[int, ...] | None  # -1 for a length that can vary
    as_bytes: bool = False  # Its texts are to be encoded.

    @classmethod
    def of(cls, dtype: Any, lengths: Iterable[object] | None, as_bytes: bool = False) -> "Spec":
        """Libraries write a length that can vary as None, a name or a symbol."""
        fixed = None if lengths is None else tuple(n if type(n) is int else -1 for n in lengths)
        return cls(dtype, fixed, as_bytes)


class Batching(NamedTuple):
    size: int
    delay: float


@dataclass(frozen=True, slots=True)
class Description:
    """All that a server needs to know to turn a request into a call. It is plain data."""

    version: int
    revision: str
    kind: Kind
    inputs: Mapping[str, Spec]  # empty if the model does not name them
    outputs: Mapping[str, Spec]
    task: str | None  # a pipeline's
    batching: Batching | None

    @property
    def takes_tensors(self) -> bool:
        return self.kind in ("tensors", "table")


class RuntimeModel(ABC):
    """Called with one input. Other attributes are those of the library's own object, `model`."""

    model: Any
    _kind: Kind = "other"
    _batching: Batching | None = None  # if the model's own files ask for it
    _inputs: Mapping[str, Spec] = {}
    _outputs: Mapping[str, Spec] = {}

    @abstractmethod
    def __call__(self, input: Any) -> Any: ...

    @abstractmethod
    def _batch(self, items: list[Any]) -> list[Any]:
        """One answer for each item."""

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # It is not set yet, as during a copy.
            raise AttributeError(name)
        return getattr(self.model, name)


def describe(model: Any, lease: Lease, batching: Batching | None) -> Description:
    """`batching` is the predictor's, which a model's own takes the place of."""
    plain = Description(lease.version, lease.revision, "other", {}, {}, None, batching)
    if isinstance(model, RuntimeModel):
        return replace(
            plain,
            kind=model._kind,
            inputs=model._inputs,
            outputs=model._outputs,
            batching=model._batching or batching,
        )
    # If transformers has not been imported, nothing can be one of its pipelines.
    pipeline: Any = getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ())
    if isinstance(model, pipeline):
        return replace(plain, kind="pipeline", task=model.task)
    return plain


def run_batch(model: Any, items: list[Any], built_in: bool) -> Any:
    if isinstance(model, RuntimeModel):
        return model._batch(items)
    if built_in:  # A pipeline is handed out as it is, so it has no `_batch`.
        from . import _transformers

        return _transformers.batch(model, items)
    return model(items)
