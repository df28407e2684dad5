"""For the steps of loading that a library cannot do in two threads at once."""

import os
import threading


class OneAtATime:
    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)  # Its holder does not live on in a child.

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.Lock()
