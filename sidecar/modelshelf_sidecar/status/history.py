"""The last hour of hits and misses, for the page."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import islice, pairwise
from operator import sub
from typing import Any

from msgspec import Struct

from ..base.counters import Counters
from ..contract.errors import CacheFull, ModelTooLarge

_SAMPLE_SECONDS = 2
_SAMPLES = 3600 // _SAMPLE_SECONDS + 1
_SPANS = 60


class Span(Struct):
    """What happened from `start` to `end`."""

    start: float
    end: float
    hits: int
    misses: int
    miss_seconds: float
    refetches: int
    failed: int
    refused: int  # the failures for lack of room
    refused_memory: int = 0  # the refusals for lack of memory, and not of disk
    memory_hits: int = 0
    memory_misses: int = 0
    reloads: int = 0


_Sample = tuple[float, tuple[Any, ...]]  # a time, and the totals then in the order of Span


class History:
    def __init__(self, counters: Counters, clock: Callable[[], float] = time.time) -> None:
        self._counters, self._clock = counters, clock
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._forgotten = 0

    async def keep_sampling(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(_SAMPLE_SECONDS)

    def sample(self) -> None:
        self._forgotten += len(self._samples) == _SAMPLES
        self._samples.append(self._now())

    def spans(self) -> list[Span]:
        """Up to this moment. Their edges stay where they were, so that a chart does not flicker."""
        step = math.ceil(len(self._samples) / _SPANS) or 1
        edges = list(islice(self._samples, -self._forgotten % step, None, step))
        return [
            Span(start, end, *map(sub, after, before))
            for (start, before), (end, after) in pairwise([*edges, self._now()])
        ]

    def _now(self) -> _Sample:
        counters, disk, memory = self._counters, self._counters.disk, self._counters.memory
        failures = disk.failures + memory.failures
        totals = disk.hits + memory.hits, disk.misses, counters.miss_seconds, counters.refetches
        refused = (
            tier[CacheFull.code] + tier[ModelTooLarge.code] for tier in (failures, memory.failures)
        )
        in_memory = memory.hits, memory.misses, counters.reloads
        return self._clock(), (*totals, failures.total(), *refused, *in_memory)
