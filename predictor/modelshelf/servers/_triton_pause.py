"""A moment with no request under way, in which to start a load on Triton.

A load blocks the HTTP thread that takes it, with every connection that this thread has. A new
connection goes to a thread that is free.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_DRAIN_SECONDS = 1.0
_TAKE_UP_SECONDS = 0.02  # for a thread to be busy with the load


class Lull:
    def __init__(self) -> None:
        self._change = threading.Condition()
        self._under_way, self._is_on = 0, False

    @contextmanager
    def request(self) -> Iterator[None]:
        with self._change:
            self._change.wait_for(lambda: not self._is_on)
            self._under_way += 1
        try:
            yield
        finally:
            with self._change:
                self._under_way -= 1
                self._change.notify_all()

    def begin(self) -> None:
        """It ends by itself."""
        with self._change:
            self._change.wait_for(lambda: not self._is_on)
            self._is_on = True
            self._change.wait_for(lambda: not self._under_way, _LONGEST_DRAIN_SECONDS)
        threading.Timer(_TAKE_UP_SECONDS, self._end).start()

    def _end(self) -> None:
        with self._change:
            self._is_on = False
            self._change.notify_all()
