"""A short pause in the requests to Triton, in which a load is started.

A load blocks the HTTP thread that takes it, and with it every request that this thread has. Triton
gives a new connection to a free thread, so requests are safe once the load has begun.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_DRAIN_SECONDS = 1.0
_PAUSE_SECONDS = 0.02  # for one of Triton's threads to take the load


class RequestPause:
    def __init__(self) -> None:
        self._change = threading.Condition()
        self._under_way, self._is_paused = 0, False

    @contextmanager
    def request(self) -> Iterator[None]:
        with self._change:
            self._change.wait_for(lambda: not self._is_paused)
            self._under_way += 1
        try:
            yield
        finally:
            with self._change:
                self._under_way -= 1
                self._change.notify_all()

    def begin(self) -> None:
        """Waits for the requests under way, and holds back new ones for a moment."""
        with self._change:
            self._change.wait_for(lambda: not self._is_paused)
            self._is_paused = True
            self._change.wait_for(lambda: not self._under_way, _LONGEST_DRAIN_SECONDS)
        threading.Timer(_PAUSE_SECONDS, self._end).start()

    def _end(self) -> None:
        with self._change:
            self._is_paused = False
            self._change.notify_all()
