"""Counts the listings that one piece of work makes, since each of them costs money or quota."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Tally:
    listings: int = 0
    pause: float = 0  # the seconds before its host's next poll, to keep within a quota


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


def pause_polls(seconds: float) -> None:
    _current.get(Tally()).pause = seconds
