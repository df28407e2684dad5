"""Threads on demand. Unlike ThreadPoolExecutor's, they end when idle and never delay an exit."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from .future import Outcome

T = TypeVar("T")

_Job = tuple[Outcome[Any], Callable[[], Any]]

_IDLE_SECONDS = 5


class Workers:
    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = f"modelshelf-{name}", limit
        self._jobs: deque[_Job] = deque()
        self._more = threading.Condition()
        self._threads = self._idle = 0

    def submit(self, job: Callable[[], T]) -> Outcome[T]:
        outcome: Outcome[T] = Outcome()
        with self._more:
            self._jobs.append((outcome, job))
            if len(self._jobs) > self._idle and self._threads < self._limit:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
            self._more.notify()
        return outcome

    def _work(self) -> None:
        # One job a call, so that an idle thread keeps no model alive through its variables.
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._more:
            self._idle += 1
            self._more.wait_for(lambda: self._jobs, _IDLE_SECONDS)
            self._idle -= 1
            if not self._jobs:
                self._threads -= 1
                return False
            job = self._jobs.popleft()
        _run(*job)
        return True


class Lanes:
    """Workers of which one lane takes only some, so that a slow model delays no other."""

    def __init__(self, name: str, each: int, total: int) -> None:
        self._workers, self._each = Workers(name, total), each
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, deque[_Job]] = {}
        self._running: Counter[Hashable] = Counter()

    def submit(self, lane: Hashable, work: Callable[[], T]) -> Outcome[T]:
        outcome: Outcome[T] = Outcome()
        with self._lock:
            self._waiting.setdefault(lane, deque()).append((outcome, work))
            if self._running[lane] < self._each:
                self._workers.submit(partial(self._drain, lane))
                self._running[lane] += 1
        return outcome

    def _drain(self, lane: Hashable) -> None:
        while True:
            with self._lock:
                if not self._waiting[lane]:
                    self._running[lane] -= 1
                    if not self._running[lane]:
                        del self._running[lane], self._waiting[lane]
                    return
                job = self._waiting[lane].popleft()
            _run(*job)


def _run(outcome: Outcome[T], work: Callable[[], T]) -> None:
    if outcome.begin():
        try:
            value = work()
        except BaseException as error:
            outcome.fail(error)
        else:
            outcome.succeed(value)
