"""Calls loaded models from other threads than the caller's: in a batch, a pool or a worker."""

from contextvars import copy_context
from functools import partial
from typing import Any

from .._protocols.signature import Call
from .._threads.deadline import Deadline
from .._threads.future import Future
from .._threads.pool import KeyedThreadPool
from .batching import Batcher
from .cache import ON_EVENT_LOOP, MemoryCache
from .jobs import Job, LocalModel, ModelInWorker
from .loaded import LoadedModel

CALLS_A_MODEL = 32
_CALLS_AT_ONCE = 2048  # as many as the gateway takes requests, so that hung calls hold up no other


class Caller:
    """Whoever uses it has acquired the model."""

    def __init__(self, cache: MemoryCache) -> None:
        self._cache, self._batcher = cache, Batcher()
        self._threads = KeyedThreadPool("call", _CALLS_AT_ONCE)

    def call(self, loaded: LoadedModel, input: Any, call: Call, deadline: Deadline) -> Future[Any]:
        if loaded.description.batching:  # It needs no thread while it waits for its batch.
            return self._batcher.submit(loaded, input, call, deadline.timeout)
        return self.run(loaded, LocalModel.call, (input, call), deadline)

    def run(
        self, loaded: LoadedModel, job: Job, arguments: tuple[Any, ...], deadline: Deadline
    ) -> Future[Any]:
        if isinstance(loaded.runner, ModelInWorker):
            return loaded.runner._submit(job, *arguments)
        model = LocalModel(loaded, self._batcher, deadline)
        work = partial(copy_context().run, job, model, *arguments)
        return self._threads.submit(loaded, work, jobs_at_once(loaded))

    async def result(self, loaded: LoadedModel, future: Future[Any], deadline: Deadline) -> Any:
        try:
            return await deadline.wait_async(future)
        finally:
            # A running call goes on, so the model is held until it ends.
            if not future.done:
                self._cache.share(loaded, ON_EVENT_LOOP)
                future.when_done(partial(self._cache.release, loaded, ON_EVENT_LOOP))


def jobs_at_once(loaded: LoadedModel) -> int:
    """For a model that batches, enough to fill the next batch while one runs."""
    batching = loaded.description.batching
    return max(CALLS_A_MODEL, 2 * batching.size if batching else 0)
