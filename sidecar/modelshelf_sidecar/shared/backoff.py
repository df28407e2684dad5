"""Remembered failures: what has just failed is not tried again until a pause has passed."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..contract.errors import ModelShelfError
from .bounded import BoundedDict

K = TypeVar("K", bound=Hashable)

Clock = Callable[[], float]


class Backoff(NamedTuple):
    """How the pause grows with each failure in a row, in seconds."""

    first: float = 1.0
    growth: float = 2.0
    longest: float = 60.0

    def after(self, pause: float | None) -> float:
        return self.first if pause is None else min(pause * self.growth, self.longest)


USUAL_BACKOFF = Backoff()


@dataclass(frozen=True, slots=True)
class Failure:
    """The error's class and words. The error itself would keep its frames alive."""

    kind: type[ModelShelfError]
    message: str
    backoff: Backoff
    pause: float
    until: float

    def error(self) -> ModelShelfError:
        return self.kind(self.message)


class Failures(Generic[K]):
    """The last failure for each key, for up to `limit` keys."""

    __slots__ = ("_clock", "_last")

    def __init__(self, limit: int, clock: Clock = time.monotonic) -> None:
        self._last: BoundedDict[K, Failure] = BoundedDict(limit)
        self._clock = clock

    def record(self, key: K, error: ModelShelfError, backoff: Backoff = USUAL_BACKOFF) -> Failure:
        """A failure during the pause does not lengthen it: callers of one attempt fail together."""
        now, earlier = self._clock(), self._last.get(key)
        if earlier and earlier.backoff != backoff:  # It was a failure of another kind.
            earlier = None
        if earlier and now < earlier.until:
            pause, until = earlier.pause, earlier.until
        else:
            pause = backoff.after(earlier.pause if earlier else None)
            until = now + pause
        failure = self._last[key] = Failure(type(error), str(error), backoff, pause, until)
        return failure

    def last(self, key: K) -> Failure | None:
        """It is kept after its pause, until it is cleared."""
        return self._last.get(key)

    def backing_off(self, key: K) -> Failure | None:
        """The last failure, if its pause has not passed."""
        failure = self._last.get(key)
        return failure if failure and self._clock() < failure.until else None

    def raise_if_backing_off(self, key: K) -> None:
        if failure := self.backing_off(key):
            raise failure.error()

    def items(self) -> list[tuple[K, Failure]]:
        return list(self._last.items())

    def clear(self, key: K) -> None:
        self._last.pop(key, None)

    def clear_all(self) -> None:
        self._last.clear()
