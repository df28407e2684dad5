"""All of the sidecar's thread pools.

Work that can hang on one thing, such as a store or a network mount, never shares a pool with work
that does not need that thing. A pool starts its threads only as they are needed.
"""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

LISTINGS_AT_ONCE = 32  # for each host


class Cancelled(Exception):
    """Ends work in a thread, which cannot be cancelled from outside."""


_is_wanted: ContextVar[Callable[[], bool]] = ContextVar("is_wanted", default=lambda: True)


def raise_if_cancelled() -> None:
    """Long work in a pool calls this between its steps."""
    if not _is_wanted.get()():
        raise Cancelled


class Pool:
    def __init__(self, name: str, size: int, at_start: Callable[[], None] | None = None) -> None:
        self._executor = ThreadPoolExecutor(size, name, at_start)

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """If this is cancelled, the work ends at its next `raise_if_cancelled`."""
        return await self.run_while(lambda: True, partial(work, *args, **kwargs))

    async def run_while(self, is_wanted: Callable[[], bool], work: Callable[[], T]) -> T:
        """The same, and the work also ends once `is_wanted` says no."""
        context, is_awaited = copy_context(), True
        context.run(_is_wanted.set, lambda: is_awaited and is_wanted())
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._executor, context.run, work)
        finally:
            is_awaited = False


def _wake_without_preempting() -> None:
    """Otherwise hundreds of threads lose a fifth of their time in passing the GIL around."""
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


CACHE_FOLDER = Pool("cache", 16)  # touches the cache folder, and nothing else
FLUSH = Pool("flush", 1)
TRACE = Pool("trace", 1)
DOWNLOAD = Pool("download", 1024, _wake_without_preempting)  # more than all fetches' shares
UNPACK = Pool("unpack", 64)
LOCAL_HIT = Pool("local", 512)  # sees whether a local model is still there
VERIFY_NOW = Pool("verify", 512)  # so many that no caller waits behind another's large file
VERIFY_LATER = Pool("verify-later", 5)  # one for the background, and four for `modelshelf verify`


@cache
def for_listing(host: str) -> Pool:
    return Pool("list", LISTINGS_AT_ONCE)
