"""Trying again after a fault that may pass."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

from .base import File, Interrupted, Source

T = TypeVar("T")

TRIES = 8
FIRST_PAUSE = 0.05


def pauses() -> Iterator[float]:
    """The seconds to wait between tries."""
    # Jitter keeps the ranges of a throttled fetch from coming back all at once.
    return (FIRST_PAUSE * 2**failures * random.uniform(0.5, 1) for failures in range(TRIES - 1))


def retrying(attempt: Callable[[], T], after: type[Exception] = Interrupted) -> T:
    for pause in pauses():
        try:
            return attempt()
        except after:
            time.sleep(pause)
    return attempt()


def start_of(source: Source, file: File, size: int) -> bytes:
    def read() -> bytes:
        start = b""
        with closing(source.read(file, 0, min(size, file.size))) as pieces:
            for piece in pieces:
                start += piece
                if len(start) > size:  # It has no ranges.
                    break
        return start[:size]

    return b"" if file.is_empty else retrying(read)
