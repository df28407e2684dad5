"""Calls loaded models from an event loop, by running them in other threads."""

from contextvars import copy_context
from functools import partial
from typing import Any

from .._protocols.signature import Call
from .._threads.deadline import Deadline
from .._threads.pool import KeyedThreadPool
from .batching import Batcher
from .cache import ON_EVENT_LOOP, LoadedModel, MemoryCache

ASYNC_CALLS_A_MODEL = 32
ASYNC_CALLS_AT_ONCE = 256


class AsyncCaller:
    def __init__(self, cache: MemoryCache, batcher: Batcher) -> None:
        self._cache, self._batcher = cache, batcher
        self._threads = KeyedThreadPool("call", ASYNC_CALLS_A_MODEL, ASYNC_CALLS_AT_ONCE)

    async def call(self, loaded: LoadedModel, input: Any, call: Call, deadline: Deadline) -> Any:
        """The caller has acquired the model."""
        if loaded.description.batching:
            future = self._batcher.submit(loaded, input, call, deadline.timeout)
        else:
            context = copy_context()
            future = self._threads.submit(
                loaded, lambda: context.run(loaded.runner._predict, input, call)
            )
        try:
            return await deadline.wait_async(future)
        finally:
            # A running call cannot be stopped, so the model is held until it ends.
            if not future.done:
                self._cache.share(loaded, ON_EVENT_LOOP)
                future.when_done(partial(self._cache.release, loaded, ON_EVENT_LOOP))
