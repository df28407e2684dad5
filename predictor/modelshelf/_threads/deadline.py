"""Waiting for another thread's work, from a thread or an event loop, up to a caller's timeout."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from modelshelf_sidecar.contract.errors import ModelNotReady

from .._sidecar.calls import parse_timeout
from .future import Outcome

T = TypeVar("T")


class Deadline:
    """It ends a wait for work that has not begun. Work that has begun is waited out.

    `unclaimed` gets a result that arrives for a caller that has left.
    """

    __slots__ = ("_end", "_name", "_timeout")

    def __init__(self, name: str, timeout: float | None) -> None:
        self._name, self._timeout = name, timeout
        self._end = None if timeout is None else time.monotonic() + parse_timeout(timeout)

    def wait(self, outcome: Outcome[T], unclaimed: Callable[[T], None] | None = None) -> T:
        try:
            if self._end is not None:
                outcome.wait(self._end - time.monotonic())
                self._give_up_unless_begun(outcome)
            return outcome.result()
        except BaseException:
            _abandon(outcome, unclaimed)
            raise

    async def await_(self, outcome: Outcome[T], unclaimed: Callable[[T], None] | None = None) -> T:
        import asyncio  # Imported late, as a program without a loop should not pay for it.

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(done.set)

        outcome.when_done(wake)
        try:
            if self._end is not None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._end - time.monotonic()):
                        await done.wait()
                self._give_up_unless_begun(outcome)
            await done.wait()
            return outcome.result()
        except BaseException:
            _abandon(outcome, unclaimed)
            raise

    def _give_up_unless_begun(self, outcome: Outcome[T]) -> None:
        if outcome.cancel():
            raise ModelNotReady(
                f"{self._name!r} was still loading, or busy with other calls, "
                f"after {self._timeout:g} s: try again"
            )


NO_DEADLINE = Deadline("", None)


def _abandon(outcome: Outcome[T], unclaimed: Callable[[T], None] | None) -> None:
    if not outcome.cancel() and unclaimed:
        outcome.when_given(unclaimed)
