"""All that the sidecar counts. The parts write here, and `status/` reads."""

import threading
from collections import Counter

from prometheus_client import Histogram

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)  # seconds


class ByteCount:
    """A count that many threads add to. What it gets is added to its parent too."""

    def __init__(self, parent: "ByteCount | None" = None) -> None:
        self.bytes = 0
        self._parent, self._lock = parent, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.bytes += count
        if self._parent:
            self._parent.add(count)


class TierCounters:
    """For the disk, or for the memory of all predictors together."""

    def __init__(self, queue_wait: Histogram) -> None:
        self.hits = self.misses = self.evictions = 0
        self.failures: Counter[str] = Counter()  # misses that ended in an error, by its code
        self.queue_wait = queue_wait


class Counters:
    def __init__(self) -> None:
        queue_wait = _histogram(
            "queue_wait_seconds", "A fetch's or a load's wait for its turn and its room.", "tier"
        )
        self.disk = TierCounters(queue_wait.labels("disk"))
        self.memory = TierCounters(queue_wait.labels("memory"))
        self.fetches = self.refetches = self.reloads = self.bytes_saved = 0
        self.fetches_waiting = self.fetches_running = 0
        self.fetched = ByteCount()
        self.polls = self.poll_failures = 0
        self.load_failures = 0  # revisions that a predictor has failed to load
        self.miss_seconds = 0.0
        self.load_time = _histogram("load_seconds", "From disk into a predictor.")
        self.fetch_time = _histogram("fetch_seconds", "From a fetch's turn to its end.")
        self._miss_time = _histogram("miss_seconds", "A caller's wait on a disk miss.")
        self.histograms = self._miss_time, self.load_time, queue_wait, self.fetch_time

    def count_miss(self, seconds: float) -> None:
        self.disk.misses += 1
        self.miss_seconds += seconds
        self._miss_time.observe(seconds)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(name, meaning, labels, "modelshelf", registry=None, buckets=_BOUNDS)
