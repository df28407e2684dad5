"""Waiting for a future, from a thread or an event loop, up to a caller's timeout."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from modelshelf_sidecar.contract.errors import BadRequest, ModelNotReady, ModelShelfError

from .future import Future

T = TypeVar("T")

Explain = Callable[[], ModelShelfError | None]


def parse_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 <= timeout < math.inf:
        raise BadRequest(f"{timeout!r:.40} is not a timeout: give seconds, or None for no limit")
    return timeout


class Deadline:
    """Ends the wait for work that has not begun. Work that has begun is waited for to its end."""

    __slots__ = ("_name", "end", "timeout")

    def __init__(self, name: str, timeout: float | None) -> None:
        self._name, self.timeout = name, timeout
        self.end = None if timeout is None else time.monotonic() + parse_timeout(timeout)

    def wait(
        self,
        future: Future[T],
        unclaimed: Callable[[T], None] | None = None,
        explain: Explain | None = None,
    ) -> T:
        """`unclaimed` is given a result that arrives after the caller has left.

        `explain` may supply a more exact error than the usual one for a deadline that has passed.
        """
        try:
            if self.end is not None:
                future.wait(self.end - time.monotonic())
                self._give_up_unless_begun(future, explain)
            return future.result()
        except BaseException:
            _abandon(future, unclaimed)
            raise

    async def wait_async(
        self,
        future: Future[T],
        unclaimed: Callable[[T], None] | None = None,
        explain: Explain | None = None,
    ) -> T:
        import asyncio  # Imported late, as a program without a loop should not pay for it.

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(done.set)

        future.when_done(wake)
        try:
            if self.end is not None and future.can_be_cancelled:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.end - time.monotonic()):
                        await done.wait()
                self._give_up_unless_begun(future, explain)
            await done.wait()
            return future.result()
        except BaseException:
            _abandon(future, unclaimed)
            raise

    def _give_up_unless_begun(self, future: Future[T], explain: Explain | None) -> None:
        if future.cancel():
            raise (explain() if explain else None) or ModelNotReady(
                f"{self._name!r} was still loading, or busy with other calls, "
                f"after {self.timeout:g} s: try again"
            )


NO_DEADLINE = Deadline("", None)


def _abandon(future: Future[T], unclaimed: Callable[[T], None] | None) -> None:
    if not future.cancel() and unclaimed:
        future.when_succeeded(unclaimed)
