"""Thread pools. Unlike ThreadPoolExecutor's, their threads end when idle and never delay exit."""

import logging
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from .fork import after_fork
from .future import Future

log = logging.getLogger("modelshelf")

T = TypeVar("T")

NO_LIMIT = sys.maxsize
_IDLE_SECONDS = 5

_this_thread = threading.local()  # has `pool` in the threads of a pool


class ThreadPool:
    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = f"modelshelf-{name}", limit
        self._reset()
        after_fork(self, ThreadPool._reset)

    def _reset(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._has_jobs = threading.Condition()
        self._threads = self._idle = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """For work whose result or error somebody waits for."""
        future: Future[T] = Future()
        self.start(partial(future.run, work))
        return future

    def start(self, job: Callable[[], object]) -> None:
        """For work that nobody waits for. If it fails, that is logged."""
        with self._has_jobs:
            self._jobs.append(job)
            self._wake_a_thread()

    def start_if_free(self, job: Callable[[], object]) -> bool:
        """Like `start`, but does nothing and returns False if the job would have to queue."""
        with self._has_jobs:
            if is_free := self._threads - self._idle + len(self._jobs) < self._limit:
                self.start(job)
            return is_free

    def _wake_a_thread(self) -> None:
        if len(self._jobs) > self._idle and self._threads < self._limit:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._threads += 1
        self._has_jobs.notify()

    def _work(self) -> None:
        _this_thread.pool = self
        # Each job has a call of its own, so that an idle thread's variables keep no model alive.
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._has_jobs:
            if self._threads <= self._limit:
                self._idle += 1
                self._has_jobs.wait_for(lambda: self._jobs, _IDLE_SECONDS)
                self._idle -= 1
            if not self._jobs or self._threads - self._idle > self._limit:
                self._threads -= 1
                return False
            job = self._jobs.popleft()
        try:
            job()
        except BaseException:
            log.exception("a job failed in the thread %s", self._name)
        return True

    def _count_threads(self, change: int) -> None:
        with self._has_jobs:
            self._threads += change
            self._wake_a_thread()


@contextmanager
def outside_pool_limit() -> Iterator[None]:
    """Lets this thread's pool start another thread in its place, for a block that may hang."""
    pool: ThreadPool = _this_thread.pool
    try:
        pool._count_threads(-1)
        yield
    finally:
        pool._count_threads(+1)


class KeyedThreadPool:
    """A pool in which one key gets only some of the threads, so a slow model delays no other."""

    def __init__(self, name: str, total: int) -> None:
        self._pool = ThreadPool(name, total)
        self._reset()
        after_fork(self, KeyedThreadPool._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._running: Counter[Hashable] = Counter()

    def submit(self, key: Hashable, work: Callable[[], T], at_once: int) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queues.setdefault(key, deque()).append((future, work))
            if self._running[key] < at_once:
                self._pool.start(partial(self._drain, key))
                self._running[key] += 1
        return future

    def _drain(self, key: Hashable) -> None:
        while True:
            with self._lock:
                if not self._queues[key]:
                    self._running[key] -= 1
                    if not self._running[key]:
                        del self._running[key], self._queues[key]
                    return
                future, work = self._queues[key].popleft()
            future.run(work)
