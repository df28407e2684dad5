"""What the loads have done, kept for the reports to the sidecar."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .._threads.fork import after_fork
from .traffic import TrafficCounts

_MAX_UNREPORTED = 10_000


class LoadTime(NamedTuple):
    waited: float  # for a turn and for room
    took: float


class LoadCounters:
    def __init__(self) -> None:
        self.traffic = TrafficCounts()
        self._reset()
        after_fork(self, LoadCounters._reset)

    def _reset(self) -> None:
        self.misses = self.loads = self.failed_loads = 0
        self.changes = 0  # rises when something has happened that is worth a prompt report
        self._lock = threading.Lock()
        self._failures: Counter[str] = Counter()  # of callers, by the error's code
        self._times: deque[LoadTime] = deque(maxlen=_MAX_UNREPORTED)

    def count_miss(self) -> None:
        with self._lock:
            self.misses += 1

    def count_change(self) -> None:
        with self._lock:
            self.changes += 1

    def count_failures(self, code: str, callers: int) -> None:
        with self._lock:
            self._failures[code] += callers

    @contextmanager
    def timed_load(self, asked_at: float) -> Iterator[None]:
        """Counts a load, and times it unless it fails."""
        began = time.monotonic()
        try:
            yield
        except BaseException:
            with self._lock:
                self.failed_loads += 1
            raise
        with self._lock:
            self.loads += 1
            self._times.append(LoadTime(began - asked_at, time.monotonic() - began))

    def take_unreported(self) -> tuple[dict[str, int], list[LoadTime]]:
        with self._lock:
            failures, times = dict(self._failures), list(self._times)
            self._failures.clear()
            self._times.clear()
        return failures, times
