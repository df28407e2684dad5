"""Finds out which of a worker's models keep memory that they take in their calls."""

import resource
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..._models.meter import MemoryMeter, meter_for

STEP_BYTES = 16 << 20  # Less is what allocators keep anyway.
_NEWS_SECONDS = 0.25


class Leaks:
    """What the process gains between two looks is put down to a model if only that was called."""

    def __init__(self, meter: MemoryMeter) -> None:
        self._meter, self._lock = meter, threading.Lock()
        self._is_on_a_device = meter is not meter_for("cpu")
        self._running = 0  # calls, loads and unloads
        self._called: set[int] = set()  # the copies, since the last look
        self._grown: Counter[int] = Counter()  # by copy
        self._told: Counter[int] = Counter()
        self._total = 0  # what all calls together have kept
        self._checked_at = 0.0
        self._start_anew()

    def call_begins(self, copy: int) -> None:
        with self._lock:
            self._running += 1
            self._called.add(copy)

    def call_ends(self) -> None:
        with self._lock:
            self._running -= 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a load or an unload."""
        with self._lock:
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._start_anew()

    def forget(self, copy: int) -> None:
        with self._lock:
            self._called.discard(copy)
            self._total -= self._grown.pop(copy, 0)
            self._told.pop(copy, None)

    def look(self) -> dict[int, int]:
        """What each copy has kept, for those where that has changed by a step."""
        with self._lock:
            if self._running:
                return {}
            called, self._called = self._called, set()
            if self._may_have_grown():
                self._count(called)
            if (now := time.monotonic()) - self._checked_at < _NEWS_SECONDS:
                return {}
            self._checked_at = now
            if not self._changed():
                return {}
            self._meter.trim()  # Much of it may be free by now, such as the body of a request.
            self._count(called)
            dict.update(self._told, changed := self._changed())
            return changed

    def _changed(self) -> dict[int, int]:
        return {c: n for c, n in self._grown.items() if abs(n - self._told[c]) >= STEP_BYTES}

    def _may_have_grown(self) -> bool:
        """A look costs as much as a quick call. The host's memory grows only by page faults."""
        return self._is_on_a_device or _page_faults() != self._faults

    def _count(self, called: set[int]) -> None:
        before, modules = self._seen, self._modules
        self._start_anew()
        change = self._seen - before if modules == self._modules else 0  # An import is no leak.
        self._total = max(self._total + change, 0)
        for copy in called if len(called) == 1 else ():
            self._grown[copy] = max(self._grown[copy] + change, 0)
        if self._total < (claimed := self._grown.total()):
            self._grown = Counter({c: n * self._total // claimed for c, n in self._grown.items()})

    def _start_anew(self) -> None:
        self._seen: int = self._meter.private_bytes()
        self._faults: int = _page_faults()
        self._modules: int = len(sys.modules)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
