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
    """What the process gains is put down to the last call to end, once no other is running."""

    def __init__(self, meter: MemoryMeter) -> None:
        self._meter, self._lock = meter, threading.Lock()
        self._is_on_a_device = meter is not meter_for("cpu")
        self._running = self._pauses = 0
        self._grown: Counter[int] = Counter()  # by copy
        self._told: Counter[int] = Counter()
        self._total = 0  # what all calls together have kept
        self._told_at = 0.0
        self._start_anew()

    def call_begins(self) -> None:
        with self._lock:
            self._running += 1

    def call_ends(self, copy: int) -> None:
        with self._lock:
            self._running -= 1
            if not (self._running or self._pauses) and self._may_have_grown():
                change = self._change()
                self._grown[copy] = max(self._grown[copy] + change, 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a load or an unload."""
        with self._lock:
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._start_anew()

    def forget(self, copy: int) -> None:
        with self._lock:
            self._total -= self._grown.pop(copy, 0)
            self._told.pop(copy, None)

    def news(self) -> dict[int, int]:
        """What each copy has kept, for those where that has changed by a step."""
        if (now := time.monotonic()) - self._told_at < _NEWS_SECONDS:
            return {}
        self._told_at = now
        with self._lock:
            if self._pauses or not self._changed():
                return {}
            # Much of it may be free by now, such as the body of a request.
            self._meter.trim()
            kept = max(self._total + self._meter.private_bytes() - self._seen, 0)
            if kept < (claimed := self._grown.total()):
                self._grown = Counter({c: n * kept // claimed for c, n in self._grown.items()})
                self._total = kept
                self._start_anew()
            changed = self._changed()
            dict.update(self._told, changed)
            return changed

    def _changed(self) -> dict[int, int]:
        return {c: n for c, n in self._grown.items() if abs(n - self._told[c]) >= STEP_BYTES}

    def _may_have_grown(self) -> bool:
        """A look costs as much as a quick call. The host's memory grows only by page faults."""
        return self._is_on_a_device or _page_faults() != self._faults

    def _change(self) -> int:
        """Since the last look. What came with an import is no model's."""
        before, modules = self._seen, self._modules
        self._start_anew()
        change = self._seen - before if modules == self._modules else 0
        self._total += change
        return change

    def _start_anew(self) -> None:
        self._seen: int = self._meter.private_bytes()
        self._faults: int = _page_faults()
        self._modules: int = len(sys.modules)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
