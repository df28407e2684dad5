"""Counts the listings that one piece of work makes, since each of them costs money."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Tally:
    listings: int = 0


_current: ContextVar[Tally] = ContextVar("tally")


@contextmanager
def tallied() -> Iterator[Tally]:
    token = _current.set(tally := Tally())
    try:
        yield tally
    finally:
        _current.reset(token)


def count_listing() -> None:
    _current.get(Tally()).listings += 1
