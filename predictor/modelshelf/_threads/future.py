"""The result of another thread's work, for one waiter."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    """Built on two bare locks: with concurrent.futures, batching loses a third of its rate."""

    __slots__ = ("_callbacks", "_error", "_pending", "_taken", "_value", "cancelled", "done")

    def __init__(self) -> None:
        self.done = self.cancelled = False
        self._taken = threading.Lock()  # taken by `begin` or `cancel`, whichever is first
        self._pending = threading.Lock()
        self._pending.acquire()
        self._error: BaseException | None = None
        self._callbacks: deque[Callable[[], object]] = deque()

    @property
    def can_be_cancelled(self) -> bool:
        return not self._taken.locked()

    def begin(self) -> bool:
        """False if it was cancelled first."""
        return self._taken.acquire(blocking=False)

    def cancel(self) -> bool:
        """False if the work has begun."""
        if self._taken.acquire(blocking=False):
            self.cancelled = True
            self._finish()
        return self.cancelled

    def run(self, work: Callable[[], T]) -> None:
        """Does the work and keeps its result or error, unless it was cancelled first."""
        if self.begin():
            try:
                value = work()
            except BaseException as error:
                self.fail(error)
            else:
                self.succeed(value)

    def succeed(self, value: T) -> None:
        self._value = value
        self._finish()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._finish()

    def wait(self, timeout: float | None = None) -> None:
        if not self.done:
            self._pending.acquire(timeout=-1 if timeout is None else max(timeout, 0))

    def result(self) -> T:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def when_done(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.done:
            self._call_back()

    def when_succeeded(self, take: Callable[[T], object]) -> None:
        self.when_done(lambda: self.cancelled or self._error is not None or take(self._value))

    def _finish(self) -> None:
        self.done = True
        self._pending.release()
        self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # The other thread was quicker.
                return
            callback()
