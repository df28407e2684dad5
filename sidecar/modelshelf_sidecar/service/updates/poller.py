"""Has each model on this machine polled once in an interval, within a rate of listings."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from ...base.logs import caused_by, log
from ...base.tasks import Flights
from ...catalog.catalog import Catalog
from ...sources.tally import tallied
from .schedule import Rota
from .updater import Refresher

_POLLS_AT_ONCE = 16  # for each host: half of the catalog's threads, so that misses have the rest


class Polling(NamedTuple):
    interval: float  # in seconds; 0 for never
    rate: float  # listings a second


class Poller:
    def __init__(self, catalog: Catalog, refresher: Refresher, polling: Polling) -> None:
        self.polls, self.is_on = 0, polling.interval > 0
        self._catalog, self._refresher, self._polling = catalog, refresher, polling
        self._rotas: dict[str, Rota] = {}  # by host, so that a stalled one holds up no other
        self._rounds: Flights[str, None] = Flights()
        self._running: Flights[object, None] = Flights()
        self._checked_before: dict[str, float] = {}  # of those whose poll is running
        self._next_turn = 0.0
        self._stopped = False

    @property
    def oldest_check(self) -> float | None:
        """In seconds since the epoch."""
        checks = [at for rota in self._rotas.values() if (at := rota.oldest_check) is not None]
        checks += self._checked_before.values()
        return min(checks) - time.monotonic() + time.time() if checks else None

    def watch(self, name: str) -> None:
        """Polls the model from now on, for as long as anything of it is here or awaited."""
        if name not in (rota := self._rota(name)):
            rota.note_check(name, time.monotonic())

    def note_use(self, name: str) -> None:
        self._rota(name).note_use(name, time.monotonic())

    async def stop(self) -> None:
        self._stopped = True
        await self._rounds.cancel()
        await self._running.cancel()

    def _rota(self, name: str) -> Rota:
        if (host := self._catalog.host_of(name)) not in self._rotas:
            rota = self._rotas[host] = Rota(self._polling.interval)
            if self._polling.interval and not self._stopped:
                self._rounds.start(host, lambda: self._go_round(rota))
        return self._rotas[host]

    async def _go_round(self, rota: Rota) -> None:
        slots = asyncio.Semaphore(_POLLS_AT_ONCE)
        while True:
            await asyncio.sleep(rota.seconds_to_next(time.monotonic()))
            await slots.acquire()
            await asyncio.sleep(self._next_turn - time.monotonic())
            if name := self._whose_turn(rota):
                await asyncio.sleep(self._book(1))  # Another host's round may have come first.
                task = self._running.start(object(), partial(self._poll, rota, name))
                task.add_done_callback(lambda _: slots.release())
            else:
                slots.release()

    def _whose_turn(self, rota: Rota) -> str | None:
        if (name := rota.next(now := time.monotonic())) is None:
            return None
        if not self._refresher.follows(name):
            rota.drop(name)
            return None
        is_running, before = name in self._checked_before, rota.last_check(name)
        rota.note_check(name, now)
        self._checked_before.setdefault(name, before)
        return None if is_running else name

    def _book(self, listings: int) -> float:
        """Returns the seconds until their turn."""
        turn = max(self._next_turn, now := time.monotonic())
        self._next_turn = turn + listings / self._polling.rate
        return turn - now

    async def _poll(self, rota: Rota, name: str) -> None:
        with tallied() as tally, caused_by("a poll"):
            try:
                await self._refresher.poll(name, self._polling.interval)
            except Exception:  # No caller would hear of it.
                log.exception("failed to poll %r", name)
        self.polls += 1
        del self._checked_before[name]
        self._book(max(tally.listings - 1, 0))  # Pages and retries are paid for afterwards.
        rota.note_check(name, now := time.monotonic())
        if self._refresher.has_seen_change(name):  # Its second look must not wait behind all.
            rota.note_use(name, now)
