"""Trying again after a fault that may pass."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from .base import Interrupted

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
