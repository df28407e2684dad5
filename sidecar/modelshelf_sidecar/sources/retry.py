"""Trying a request again after a fault that may pass."""

import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from ..contract.errors import UpstreamError

T = TypeVar("T")

TRIES = 8


class Interrupted(UpstreamError):
    """A fault that may pass, so it is worth another try."""


class Retries(NamedTuple):
    first_pause: float = 0.05  # in seconds; it doubles with each try
    stall_seconds: float = 10  # A server that sends nothing for so long has failed that try.
    sign_in_pause: float = 60  # between two searches for credentials that denials have caused

    def pauses(self) -> Iterator[float]:
        """The seconds to wait between tries."""
        # Jitter keeps the ranges of a throttled fetch from coming back all at once.
        return (self.first_pause * 2**n * random.uniform(0.5, 1) for n in range(TRIES - 1))

    def run(self, attempt: Callable[[], T], after: type[Exception] = Interrupted) -> T:
        for pause in self.pauses():
            try:
                return attempt()
            except after:
                time.sleep(pause)
        return attempt()


USUAL_RETRIES = Retries()
