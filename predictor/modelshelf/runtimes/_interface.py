"""What `runtime=` takes: a way to load models that knows more than a `loader=` does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import InvalidModel

from .._sidecar.lease import Key, Lease
from .._sidecar.transport import Transport
from . import load
from ._options import Options, inherited


class PartFailed(InvalidModel):
    """Says which, so that a lower version of that part can be tried."""

    identity: tuple[str, str]

    @classmethod
    def of(cls, part: Lease, error: InvalidModel) -> "PartFailed":
        failed = cls(f"its step {part.name!r} does not load: {error}")
        failed.identity = error.identity if isinstance(error, PartFailed) else part._identity
        return failed


class Runtime(ABC):
    _is_elsewhere = False  # Its models are in another process, so their size cannot be measured.
    _max_models: int | None = None

    def __init__(self) -> None:
        self._timed_leases: set[str] = set()  # those that end when their models are unloaded

    def _open(self, transport: Transport, options: Options) -> None:
        self._options = options

    def _parts(self, lease: Lease) -> list[Key]:
        """The names and versions of the other models that this one is made of."""
        return []

    @abstractmethod
    def _load(self, lease: Lease) -> Any: ...

    def _unload(self, model: Any) -> None:  # noqa: B027
        """Besides dropping it."""

    def _close(self) -> None:  # noqa: B027
        """After all have been unloaded."""


class InProcess(Runtime):
    """A `loader=`, or else whatever the files are found to be."""

    def __init__(self, loader: Callable[[Path], Any] | None) -> None:
        super().__init__()
        self._loader = loader or load

    def _load(self, lease: Lease) -> Any:
        token = inherited.set(self._options)
        try:
            return self._loader(lease.path)
        finally:
            inherited.reset(token)
