"""Whose turn it is to be polled. It does no I/O, and is told the time."""

import random
from collections import OrderedDict
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from ..shared.bounded import BoundedDict

SOONEST = 0.8  # of an interval: two polls of a model are at least so far apart

_RECENTLY_USED = 1000
_USE_SECONDS = 0.1


class _Wait(NamedTuple):
    since: float
    until: float


class PollQueue:
    """The models on one host."""

    def __init__(self, host: str, interval: float) -> None:
        self.host, self._interval = host, interval
        self._waits: OrderedDict[str, _Wait] = OrderedDict()  # the longest first
        self._used: BoundedDict[str, float] = BoundedDict(_RECENTLY_USED)
        self._favour_used = False

    def __contains__(self, name: str) -> bool:
        return name in self._waits

    def names(self) -> Iterable[str]:
        return self._waits.keys()

    @property
    def oldest_check(self) -> float | None:
        return next((wait.since for wait in self._waits.values()), None)

    def last_check(self, name: str) -> float:
        return self._waits[name].since

    def add(self, name: str, now: float) -> None:
        if name not in self._waits:
            self.record_check(name, now)

    def remove(self, name: str) -> None:
        self._waits.pop(name, None)

    def record_check(self, name: str, now: float) -> None:
        # Jitter keeps machines that started together from asking together.
        self._waits[name] = _Wait(now, now + self._interval * random.uniform(SOONEST, 1))
        self._waits.move_to_end(name)

    def record_sweep(self, name: str, now: float) -> None:
        """With no jitter, since the first of many to be due would start the next sweep."""
        self._waits[name] = _Wait(now, now + self._interval)
        self._waits.move_to_end(name)

    def record_use(self, name: str, now: float) -> None:
        if now - self._used.get(name, -inf) > _USE_SECONDS:  # Every hit comes by here.
            self._used[name] = now
            self._used.move_to_end(name)

    def seconds_to_next(self, now: float) -> float:
        return next((wait.until - now for wait in self._waits.values()), self._interval)

    def next(self, now: float) -> str | None:
        """When many are due, those in use get every other turn, and the rest go in order."""
        if self.seconds_to_next(now) > 0:
            return None
        longest = next(iter(self._waits))
        self._favour_used = not self._favour_used
        if not self._favour_used:
            return longest

        def urgency(name: str) -> float:
            return (now - self._waits[name].since) / (now - self._used[name] + self._interval)

        due = (n for n in self._used if n in self._waits and self._waits[n].until <= now)
        return max(due, key=urgency, default=longest)


class PollSchedule:
    """A queue for each host, so that a stalled host holds up no other's models."""

    def __init__(self, interval: float, host_of: Callable[[str], str]) -> None:
        self.queues: dict[str, PollQueue] = {}
        self._interval, self._host_of = interval, host_of

    def queue_of(self, name: str) -> PollQueue:
        if (host := self._host_of(name)) not in self.queues:
            self.queues[host] = PollQueue(host, self._interval)
        return self.queues[host]
