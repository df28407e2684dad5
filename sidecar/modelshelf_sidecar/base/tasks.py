"""The few shapes of concurrency that the sidecar needs on its event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from ..contract.errors import ModelNotReady, ModelShelfError
from ..shared.backoff import Backoff
from .logs import log

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

Work = Callable[[], Coroutine[Any, Any, T]]


class SingleFlight(Generic[K, T]):
    """At most one task for a key. Callers share it, and it goes on when they leave."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._tasks: dict[K, asyncio.Task[T]] = {}
        self._waiters: Counter[asyncio.Task[T]] = Counter()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, key: K, work: Work[T]) -> asyncio.Task[T]:
        task = self._tasks.get(key)
        if task is None or task.done():
            task = self._tasks[key] = asyncio.create_task(work())
            task.add_done_callback(partial(self._finish, key))
        return task

    async def join(self, key: K, work: Work[T]) -> T:
        task = self.start(key, work)
        self._waiters[task] += 1
        try:
            await asyncio.wait([task])
        finally:
            self._waiters[task] -= 1
            if not self._waiters[task]:
                del self._waiters[task]
        return task.result()

    async def cancel(self, keys: Iterable[K] | None = None) -> None:
        """Ends the tasks of these keys, or all, and waits until they have cleaned up."""
        wanted = self._tasks if keys is None else keys
        await cancel(self._tasks[key] for key in wanted if key in self._tasks)

    async def drain(self) -> None:
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _finish(self, key: K, task: asyncio.Task[T]) -> None:
        if self._tasks.get(key) is task:
            del self._tasks[key]
        error = None if task.cancelled() else task.exception()
        if not error or self._waiters[task] or isinstance(error, ModelShelfError):
            return  # A caller hears of it, or it is in a model's record already.
        if isinstance(error, OSError):
            log.warning("%s failed: %s", self._what, error)
        else:
            log.error("%s failed", self._what, exc_info=error)


class Background:
    """Tasks that nobody waits for. One that fails is logged, and runs again after a pause."""

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, what: str, work: Work[None]) -> None:
        task = asyncio.create_task(self._supervise(what, work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def stop(self) -> None:
        await cancel(self._tasks)

    async def _supervise(self, what: str, work: Work[None]) -> None:
        pause = None
        while True:
            try:
                return await work()
            except Exception:
                pause = self._backoff.after(pause)
                log.exception("%s failed, and runs again in %g s", what, pause)
            await asyncio.sleep(pause)


class WaitLimit:
    """Caps the requests that wait for something slow, and ends their waits at a stop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waits: set[asyncio.Timeout] = set()
        self._is_closed = False

    @asynccontextmanager
    async def waiting(self, unfinished: int = 0) -> AsyncIterator[None]:
        """`unfinished` counts work that goes on after its callers left, which has the same cap."""
        if max(len(self._waits), unfinished) >= self._limit:
            raise ModelNotReady(
                f"{self._limit:,} requests are waiting already, which is the limit: ask again later"
            )
        if self._is_closed:
            raise _stopping()
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if wait.expired():
                raise _stopping() from None
            raise
        finally:
            self._waits.remove(wait)

    async def close(self) -> None:
        self._is_closed = True
        for wait in self._waits:
            wait.reschedule(0)
        await asyncio.sleep(0)  # They expire on the loop's next turn.


def _stopping() -> ModelNotReady:
    return ModelNotReady("the sidecar is stopping: ask again when it is back")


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
