"""The pool as a runtime, so leases, the LRU, the budget and swaps work as for any other."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel, ModelShelfError
from modelshelf_sidecar.model_settings.files import ModelFiles
from modelshelf_sidecar.model_settings.reading import read_settings
from modelshelf_sidecar.model_settings.record import ModelSettings
from modelshelf_sidecar.shared.backoff import Failure

from .._models.config import Config
from .._models.container import Capacity
from .._models.jobs import Job, ModelInWorker
from .._models.meter import Growth, RemoteMeter
from .._sidecar.lease_tree import LeaseTree
from .._threads.future import Future
from ..runtimes._interface import Runtime, WorkerTotals
from ..runtimes._opening import libraries_for
from . import libraries
from .payloads import pack
from .pool.pool import Pool
from .pool.records import Model

_CHECK_SECONDS = 1.0
_FAULT_SHOWN_SECONDS = 60
# A load that hangs takes no thread of ours and can be stopped, so others need not wait long for it.
_OVERDUE_SECONDS = 2.0


class InWorkers(Runtime):
    def __init__(self, config: Config) -> None:
        """Each worker loads and calls its models as a predictor with this config would."""
        super().__init__()
        assert config.workers
        # An import can start a GPU's driver or macOS's frameworks, and those survive no fork.
        is_safe = config.options.device == "cpu" and sys.platform == "linux"
        self.pool = Pool(replace(config.workers, shares_libraries=is_safe), _packed(config))
        self.meter = _WorkersMeter(self.pool)
        self._is_built_in = config.runtime._is_built_in
        self.config = replace(
            config,
            runtime=self,
            unloader=None,
            size_of=config.size_of and (lambda model: model._record.size),
            batching=None,
            timing=config.timing._replace(overdue=min(config.timing.overdue, _OVERDUE_SECONDS)),
        )

    def _check_environment(self, name: str | None) -> None:
        self.pool.check_environment(name)

    def _worker_totals(self) -> WorkerTotals:
        return self.pool.totals()

    def _outage(self) -> str | None:
        return self.pool.outage()

    def _load(self, files: LeaseTree, own: ModelSettings) -> "_PooledModel":
        can_share = self._is_built_in and not own.loader and self.pool.may_fork(own.environment)
        record = self.pool.add(files, own, _libraries_of(files) if can_share else [])
        return _PooledModel(self.pool, record)

    def _load_on(self, base: Any, files: LeaseTree, own: ModelSettings) -> "_PooledModel":
        """An adapter runs in its base's environment."""
        if own.environment not in (None, base._record.settings.environment):
            raise InvalidModel("it names another environment than its base: remove that key")
        own = replace(own, environment=base._record.settings.environment)
        return _PooledModel(self.pool, self.pool.add(files, own, [], base._record))

    def _unload(self, model: "_PooledModel") -> None:
        self.pool.remove(model._record)


class _PooledModel(ModelInWorker):
    def __init__(self, pool: Pool, record: Model) -> None:
        self._pool, self._record = pool, record

    def __repr__(self) -> str:
        return f"<{self._record}, in a worker>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a model in a worker can only be called, and has no {name!r}")

    def _wait_until_loaded(self, check: Callable[[], None]) -> Growth:
        first_load = self._record.first_load
        try:
            first_load.wait(_CHECK_SECONDS)
            while not first_load.done:
                check()
                first_load.wait(_CHECK_SECONDS)
            opened = first_load.result()
        except BaseException:
            self._pool.remove(self._record)
            raise
        self._signature = opened.signature
        return opened.growth

    def _submit(self, job: Job, *arguments: Any) -> Future[Any]:
        try:
            payload = pack((job, arguments))
        except Exception as error:
            raise BadRequest(f"an input for a worker must be one that pickles: {error}") from None
        return self._pool.call(self._record, payload)

    def _worker_pids(self) -> list[int]:
        return self._pool.pids_of(self._record)

    def _last_fault(self) -> Failure | None:
        fault = self._record.history.last_fault
        return fault if fault and time.monotonic() < fault.until + _FAULT_SHOWN_SECONDS else None


class _WorkersMeter(RemoteMeter):
    """Each worker measures its own loads. This is the sum that the scheduler watches."""

    is_measured = True

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    def capacity(self) -> Capacity:
        return self._pool.capacity()

    def private_bytes(self) -> int:
        return self._pool.private_bytes()


def _packed(config: Config) -> bytes:
    try:
        return pack(config)
    except Exception as error:
        raise BadRequest(
            f"loader=, unloader= and size_of= must pickle to reach a worker, and do not ({error}): "
            "let them make what they need themselves"
        ) from None


def _libraries_of(files: LeaseTree) -> list[str]:
    with suppress(ModelShelfError, OSError):  # The load says what is wrong.
        settings = read_settings(ModelFiles.at(files.lease.path, files.lease._beside))
        return [name for name in libraries_for(settings) if name in libraries.SHARED]
    return []
