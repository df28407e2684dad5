"""A lock that a forked child finds free, and a table with one lock or record for each key."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from .fork import after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class ForkSafeLock:
    """A child gets a new lock, because the thread that held the old one does not exist there."""

    def __init__(self, is_reentrant: bool = False) -> None:
        self._make = threading.RLock if is_reentrant else threading.Lock
        self._reset()
        after_fork(self, ForkSafeLock._reset)

    def _reset(self) -> None:
        self._lock = self._make()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class PerKey(Generic[K, V]):
    """Gives all threads the same object for a key. It is forgotten once nothing refers to it."""

    def __init__(self, make: Callable[[K], V]) -> None:
        self._make, self._lock = make, ForkSafeLock()
        self._objects: weakref.WeakValueDictionary[K, V] = weakref.WeakValueDictionary()

    def __getitem__(self, key: K) -> V:
        with self._lock:
            if (found := self._objects.get(key)) is None:
                found = self._objects[key] = self._make(key)
            return found

    def values(self) -> list[V]:
        with self._lock:
            return list(self._objects.values())
