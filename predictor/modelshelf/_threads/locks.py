"""For the steps that a library cannot do in two threads at once."""

import os
import threading
import weakref

_all: weakref.WeakSet["OneAtATime"] = weakref.WeakSet()


class OneAtATime:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        _all.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _renew_all() -> None:
    """A holder does not live on in a child."""
    for one in _all:
        one._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_all)
