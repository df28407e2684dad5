"""What `runtime=` takes: a way to load models that knows more than a `loader=` does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._sidecar.lease import Lease
from .._sidecar.lease_tree import Key, LeaseTree, RevisionId
from .._sidecar.transport import Transport
from ._base import RuntimeModel
from ._options import Options


class StepFailed(InvalidModel):
    """Says which step of an ensemble did not load, so that a lower version of it can be tried."""

    revision_id: RevisionId

    @classmethod
    def of(cls, step: LeaseTree, error: InvalidModel) -> "StepFailed":
        failed = cls(f"its step {step.name!r} does not load: {error}")
        failed.revision_id = (error if isinstance(error, StepFailed) else step).revision_id
        return failed


class WorkerTotals(NamedTuple):
    running: int = 0
    deaths: int = 0
    timeouts: Mapping[str, int] = {}  # by "load" and "call"


class Runtime(ABC):
    _is_remote = False  # Its models are in another process, so their size cannot be measured.
    _is_built_in = False  # It runs no loader of the user's, so a model may be loaded twice.
    _max_models: int | None = None

    def __init__(self) -> None:
        self._timed_leases: set[str] = set()  # those that end when their models are unloaded

    def _open(self, transport: Transport, options: Options) -> None:
        self._use(options)

    def _use(self, options: Options) -> None:
        """All that a worker does to open it, since that has no sidecar."""
        self._options = options

    def _check_environment(self, name: str | None) -> None:
        if name:
            raise InvalidModel(
                f"its modelshelf.yaml names the environment {name}, and only workers have "
                "those: give workers= and environments=, or remove that key"
            )

    def _worker_totals(self) -> WorkerTotals:
        return WorkerTotals()

    def _outage(self) -> str | None:
        """Why it can serve no model at all, if that is so."""
        return None

    def _steps(self, lease: Lease) -> list[Key]:
        """The other models that this one is made of, if it is an ensemble."""
        return []

    @abstractmethod
    def _load(self, files: LeaseTree, own: ModelSettings) -> RuntimeModel:
        """`own` is what the model's modelshelf.yaml says."""

    def _load_on(self, base: Any, files: LeaseTree, own: ModelSettings) -> RuntimeModel:
        """Loads an adapter, which only built-in runtimes do. `base` is what `_load` gave."""
        raise NotImplementedError

    def _unload(self, model: Any) -> None:  # noqa: B027
        """Frees whatever dropping the object would not."""

    def _close(self) -> None:  # noqa: B027
        """Called after all models have been unloaded."""


class InProcess(Runtime):
    """Loads with a `loader=`, or else with the built-in runtime for the files' format."""

    def __init__(self, loader: Callable[[Path], Any] | None) -> None:
        super().__init__()
        self._loader, self._is_built_in = loader, loader is None
        # Imported here, since a load that imports modules cannot be measured.
        import_module("._opening", __package__)

    def _load(self, files: LeaseTree, own: ModelSettings) -> RuntimeModel:
        from ._loaders import run_loader
        from ._opening import open_model

        path, options = files.lease.path, replace(self._options, lease=files.lease)
        if self._loader is None:
            return open_model(path, options)
        return run_loader(self._loader, path, own, options)

    def _load_on(self, base: Any, files: LeaseTree, own: ModelSettings) -> RuntimeModel:
        from ._opening import open_model

        return open_model(files.lease.path, replace(self._options, lease=files.lease, base=base))
