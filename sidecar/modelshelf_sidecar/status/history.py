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

from ..contract.errors import CacheFull, ModelTooLarge
from ..service.shelf import Shelf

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
    refused: int  # those of them that lacked room


_Sample = tuple[float, tuple[Any, ...]]  # a time, and the totals then in the order of Span


class History:
    def __init__(self, shelf: Shelf, clock: Callable[[], float] = time.time) -> None:
        self._shelf, self._clock = shelf, clock
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._forgotten = 0

    async def keep(self) -> None:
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
        shelf = self._shelf
        hits = shelf.hits + shelf.predictors.hits
        failures = shelf.failures + shelf.predictors.failures
        totals = hits, shelf.misses, shelf.miss_time.total, shelf.fetcher.refetches
        refused = failures[CacheFull.code] + failures[ModelTooLarge.code]
        return self._clock(), (*totals, failures.total(), refused)
