"""Work that runs where its model is, which is in this process or in a worker.

A job is a function of a `LocalModel` and of arguments that can be pickled. So a server can have a
request's bytes parsed beside the model, and get back the bytes of the answer.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.shared.backoff import Failure

from .._protocols.signature import Call
from .._threads.deadline import NO_DEADLINE, Deadline
from .._threads.future import Future
from ..runtimes._base import RuntimeModel
from .batching import Batcher, JobStats
from .loaded import LoadedModel
from .meter import Growth

Job = Callable[..., Any]


class ModelFailed(ModelShelfError):
    """A model has crashed, or raised an error that needs its library. It has been logged."""

    kind = ModelShelfError.__name__  # the name of that error's class


class LocalModel:
    """A model of this process, as a job sees it. Its methods block."""

    __slots__ = ("_batcher", "_deadline", "_loaded", "description", "name", "stats")

    def __init__(
        self, loaded: LoadedModel, batcher: Batcher, deadline: Deadline = NO_DEADLINE
    ) -> None:
        self.name, self.description = loaded.files.name, loaded.description
        self._loaded, self._batcher, self._deadline = loaded, batcher, deadline
        self.stats = JobStats(time.monotonic(), [])

    def __str__(self) -> str:
        return str(self._loaded.files)

    def call(self, input: Any, call: Call) -> Any:
        if self.description.batching:
            return self.call_on_each([input], call)[0]
        return self._loaded.runner._predict(input, call)

    def call_on_each(self, items: list[Any], call: Call) -> list[Any]:
        """For a model that batches. It waits for all that have begun, even after an error,
        since the model is held only until this returns.
        """
        futures: list[Future[Any]] = []
        try:
            for item in items:
                futures.append(
                    self._batcher.submit(
                        self._loaded, item, call, self._deadline.timeout, self.stats
                    )
                )
            return [self._deadline.wait(future) for future in futures]
        finally:
            for future in [future for future in futures if not future.cancel()]:
                future.wait()


class ModelInWorker(RuntimeModel):
    """Stands for a model that a worker has. The worker does the batching and runs the example."""

    _may_batch = False

    @abstractmethod
    def _wait_until_loaded(self, check: Callable[[], None]) -> Growth:
        """If `check` raises, the load is stopped."""

    @abstractmethod
    def _submit(self, job: Job, *arguments: Any) -> Future[Any]: ...

    @abstractmethod
    def _last_fault(self) -> Failure | None:
        """Its last crash, hang or excess of memory, if that was recent."""

    @abstractmethod
    def _worker_pids(self) -> list[int]: ...

    @property
    def _usual_call(self) -> None:
        return None

    def _predict(self, input: Any, call: Call) -> Any:
        return self._submit(LocalModel.call, input, call).result()
