"""Has each model on this machine polled once in an interval, within a rate of listings."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from ...base.counters import Counters
from ...base.logs import caused_by
from ...base.tasks import Background, SingleFlight
from ...base.threads import LISTINGS_AT_ONCE
from ...shared.backoff import Clock
from ...sources.tally import tallied
from ..model_table import ModelTable
from ..schedule import PollQueue, PollSchedule
from .sweeper import Sweeper
from .updater import Updater

_POLLS_AT_ONCE = LISTINGS_AT_ONCE // 2  # for each host, so that misses have the rest


class Polling(NamedTuple):
    interval: float  # in seconds; 0 for never
    rate: float  # listings a second


class Poller:
    def __init__(
        self,
        schedule: PollSchedule,
        table: ModelTable,
        updater: Updater,
        sweeper: Sweeper,
        polling: Polling,
        counters: Counters,
        clock: Clock,
    ) -> None:
        self.is_on = polling.interval > 0
        self._schedule, self._table, self._updater = schedule, table, updater
        self._polling, self._counters, self._clock = polling, counters, clock
        self._polls: SingleFlight[str, None] = SingleFlight("a poll")
        self._checked_before: dict[str, float] = {}  # for the models whose poll is running
        self._sweeper, self._next_turn = sweeper, 0.0
        self._paused_until: dict[str, float] = {}  # for the hosts that have a quota

    @property
    def oldest_check(self) -> float | None:
        """In seconds since the epoch."""
        checks = [queue.oldest_check for queue in self._schedule.queues.values()]
        known = [at for at in (*checks, *self._checked_before.values()) if at is not None]
        return min(known) - self._clock() + time.time() if known else None

    def start(self, background: Background) -> None:
        if self.is_on:
            background.start("finding hosts to poll", partial(self._poll_each_host, background))

    async def stop(self) -> None:
        await self._polls.cancel()

    async def _poll_each_host(self, background: Background) -> None:
        """A model that is added at run time may be on a new one."""
        polled: set[str] = set()
        while True:
            for host in self._schedule.queues.keys() - polled:
                polled.add(host)
                background.start(
                    "polling", partial(self._keep_polling, self._schedule.queues[host])
                )
            await asyncio.sleep(self._polling.interval / 2)

    async def _keep_polling(self, queue: PollQueue) -> None:
        slots = asyncio.Semaphore(_POLLS_AT_ONCE)
        while True:
            await asyncio.sleep(queue.seconds_to_next(self._clock()))
            await slots.acquire()
            await asyncio.sleep(self._paused_until.get(queue.host, 0) - self._clock())
            await asyncio.sleep(self._next_turn - self._clock())
            if requests := await self._sweep_if_due(queue):
                self._book(requests)
                slots.release()
            elif name := self._take_next(queue):
                await asyncio.sleep(self._book(1))  # Another host's poll may have come first.
                task = self._polls.start(name, partial(self._poll, queue, name))
                task.add_done_callback(lambda _: slots.release())
            else:
                slots.release()

    async def _sweep_if_due(self, queue: PollQueue) -> int:
        if queue.seconds_to_next(self._clock()) > 0:
            return 0
        return await self._sweeper.sweep_if_cheaper(queue, self._checked_before.__contains__)

    def _take_next(self, queue: PollQueue) -> str | None:
        if (name := queue.next(now := self._clock())) is None:
            return None
        if not (state := self._table.get(name)) or not state.followed():
            queue.remove(name)
            if state:
                state.changes = {}
            return None
        is_running = name in self._checked_before
        self._checked_before.setdefault(name, queue.last_check(name))
        queue.record_check(name, now)
        return None if is_running else name

    def _book(self, listings: int) -> float:
        """Takes them from the rate, and returns the seconds until their turn."""
        turn = max(self._next_turn, now := self._clock())
        self._next_turn = turn + listings / self._polling.rate
        return turn - now

    async def _poll(self, queue: PollQueue, name: str) -> None:
        with tallied() as tally, caused_by("a poll"), self._table.using(name) as state:
            try:
                await self._updater.poll(state, self._polling.interval)
            finally:
                self._counters.polls += 1
                del self._checked_before[name]
                self._book(max(tally.listings - 1, 0))  # Pages and retries are paid for afterwards.
                queue.record_check(name, now := self._clock())
                if tally.pause:
                    self._paused_until[queue.host] = now + tally.pause
            if any(not change.failed_digest for change in state.changes.values()):
                queue.record_use(name, now)  # Its second look must not wait behind all the others.
