"""The few shapes of concurrency that the sidecar needs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Flights(Generic[K, T]):
    """At most one task for a key. Callers share it, and it goes on when they leave."""

    def __init__(self) -> None:
        self._tasks: dict[K, asyncio.Task[T]] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, key: K, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        task = self._tasks.get(key)
        if task is None or task.done():
            task = self._tasks[key] = asyncio.create_task(work())
            task.add_done_callback(lambda done: self._land(key, done))
        return task

    async def join(self, key: K, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.shield(self.start(key, work))

    async def cancel(self, keys: Iterable[K] | None = None) -> None:
        """Ends the tasks of these keys, or all, and waits until they have cleaned up."""
        wanted = self._tasks if keys is None else keys
        await cancel(self._tasks[key] for key in wanted if key in self._tasks)

    async def drain(self) -> None:
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _land(self, key: K, task: asyncio.Task[T]) -> None:
        if self._tasks.get(key) is task:
            del self._tasks[key]
        if not task.cancelled():
            task.exception()  # Seen, so that asyncio does not log it when every caller has left.


class Unwanted(Exception):
    """Ends work in a thread, which cannot be cancelled from outside."""


_wanted: ContextVar[Callable[[], bool]] = ContextVar("wanted", default=lambda: True)


def check_wanted() -> None:
    """For long work in `Threads` to call between its steps."""
    if not _wanted.get()():
        raise Unwanted


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(count, name)

    async def run(self, work: Callable[[], T], wanted: Callable[[], bool] = lambda: True) -> T:
        """The work ends at its next `check_wanted` if this is cancelled, or `wanted` says no."""
        context, waiting = copy_context(), True
        context.run(_wanted.set, lambda: waiting and wanted())
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._executor, context.run, work)
        finally:
            waiting = False


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Runs the jobs side by side. The first error ends the others, and is raised as itself."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def in_steps(items: Iterable[T], step: int) -> AsyncIterator[T]:
    """The items as they are now, with a turn for other tasks after each step."""
    for number, item in enumerate(list(items), 1):
        yield item
        if not number % step:
            await asyncio.sleep(0)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    items = list(items)
    queue = iter(items)

    async def worker() -> None:
        for item in queue:
            await work(item)

    await together(worker() for _ in range(min(at_once, len(items))))
