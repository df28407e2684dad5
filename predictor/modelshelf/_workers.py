"""Threads on demand. Unlike ThreadPoolExecutor's, they end when idle and never delay an exit."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ._outcome import Outcome

T = TypeVar("T")

_IDLE_SECONDS = 5


class Workers:
    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = f"modelshelf-{name}", limit
        self._jobs: deque[tuple[Outcome[Any], Callable[[], Any]]] = deque()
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
            outcome, job = self._jobs.popleft()
        if outcome.begin():
            try:
                outcome.succeed(job())
            except BaseException as error:
                outcome.fail(error)
        return True
