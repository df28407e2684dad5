"""Reserves space under the budget, for one newcomer after another."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field

from cachetools import TTLCache

from ..base.events import Event, Events
from ..contract.digest import digest
from ..contract.errors import CacheFull, ModelTooLarge
from ..contract.sizes import format_size
from ..contract.wire import DiskStats
from ..shared.bounded import BoundedDict
from ..store.snapshot import Snapshot
from .disk_cache import Cache
from .index import Inventory
from .ledger import Costs

# A holder's flock ends without a word to us, so a newcomer that waits has to look again.
_LOOK_AGAIN_SECONDS = 0.02
# How long predictors get to let a model go, before others are asked in its place.
_GIVE_WAY_SECONDS = 1.0
_REPORT_SECONDS = 0.5
# How long a refresh waits when no running fetch could make room for it.
_REFRESH_SECONDS = 2.0
# How long a fetch that needs more may keep what it has, while an earlier one needs more too.
_CROWDED_SECONDS = 2.0


class Crowded(Exception):
    """A fetch is to give back its space, since two that each wait for more could wait forever."""


@dataclass(eq=False)
class Newcomer:
    what: str
    owner: str
    costs: Costs
    replacing: Snapshot | None = None  # which is to stay while the newcomer is written
    resumable: bool = False  # what it has written stays when the sidecar stops
    since: float = field(default_factory=time.monotonic)
    waited_for: set[Snapshot] = field(default_factory=set)
    old_reports: dict[str, dict[str, bool]] | None = None
    reports_due: float = 0.0
    asked: dict[Snapshot, float] = field(default_factory=dict)


class Room:
    def __init__(self, cache: Cache, inventory: Inventory, events: Events, patience: float) -> None:
        self._cache, self._ledger, self._inventory = cache, cache.ledger, inventory
        self._events, self._patience = events, patience
        self.pushed_out: BoundedDict[str, bool] = BoundedDict(100_000)  # snapshots evicted for room
        self._reserved: Counter[Newcomer] = Counter()
        self._widening: list[Newcomer] = []  # the earliest first
        self._needs: TTLCache[str, int] = TTLCache(10_000, 600)  # what an earlier try came to need
        self._queue = asyncio.Lock()  # first come, first served

    def disk_stats(self) -> DiskStats:
        ledger, reserved = self._ledger, self._reserved.total()
        return {"budget": ledger.budget, "used": ledger.total - reserved, "reserved": reserved}

    def allow_for_growth(self, newcomer: Newcomer) -> None:
        newcomer.costs = _padded(newcomer, self._needs.get(newcomer.owner, 0))

    def check_fits(self, newcomer: Newcomer, besides: int = 0) -> None:
        """Refuses at once what no wait and no eviction would make room for."""
        ledger, old = self._ledger, newcomer.replacing
        needed = ledger.overhead + sum(newcomer.costs.values()) + besides
        if needed > ledger.budget:
            raise ModelTooLarge(
                f"{newcomer.what} needs {needed:,} bytes of disk with the cache's records, and "
                f"the whole budget is {ledger.budget:,} ({format_size(ledger.budget)}): "
                "raise --disk-budget"
            )
        both = {**ledger.costs_of(old.id), **newcomer.costs} if old else newcomer.costs
        if ledger.overhead + sum(both.values()) + besides > ledger.budget:
            raise _full(newcomer)

    @asynccontextmanager
    async def reservation(self, newcomer: Newcomer) -> AsyncIterator["Space"]:
        """Space to write in. The owner keeps it if the block ends well, else it is refunded."""
        owner, costs, added = newcomer.owner, newcomer.costs, 0
        self._cache.folder.restore()
        with ExitStack() as stack:
            try:
                if costs.keys() == {owner} and self._ledger.shortfall(costs) <= 0:
                    added = self._ledger.claim(owner, costs)  # A lease waits for no download.
                else:
                    added = await self._make_room(newcomer)
                    stack.enter_context(self._inventory.holding(newcomer.replacing))
                self._reserved[newcomer] = added
                yield Space(self, newcomer)
            except BaseException as error:
                if not (newcomer.resumable and isinstance(error, asyncio.CancelledError)):
                    await self._cache.refund(owner)
                raise
            finally:
                del self._reserved[newcomer]

    async def widen(self, newcomer: Newcomer, total: int) -> None:
        """It passes the queue, where others may be waiting for the very space that it holds."""
        self._needs[newcomer.owner] = max(total, self._needs.get(newcomer.owner, 0))
        newcomer.costs, newcomer.since = _padded(newcomer, total), time.monotonic()
        self.check_fits(newcomer)
        self._widening.append(newcomer)
        try:
            while True:
                async with self._cache.deleting:
                    if (pause := await self._free_space(newcomer)) is None:
                        self._reserved[newcomer] += self._ledger.claim(
                            newcomer.owner, newcomer.costs
                        )
                        return
                is_late = time.monotonic() - newcomer.since > _CROWDED_SECONDS
                if is_late and self._widening[0] is not newcomer:
                    raise Crowded
                await asyncio.sleep(pause)
        finally:
            self._widening.remove(newcomer)

    async def settle(self, newcomer: Newcomer, costs: Costs) -> None:
        await self._cache.settle(newcomer.owner, costs)
        self._reserved[newcomer] = min(self._reserved[newcomer], sum(costs.values()))

    async def _make_room(self, newcomer: Newcomer) -> int:
        """A miss keeps its place in the queue. A refresh, which can wait, lets them pass."""
        is_refresh = newcomer.replacing is not None
        async with nullcontext() if is_refresh else self._queue:
            while True:
                async with self._queue if is_refresh else nullcontext(), self._cache.deleting:
                    # Only during its turn, or two refreshes could hold each other's room.
                    with self._inventory.holding(newcomer.replacing):
                        if (pause := await self._free_space(newcomer)) is None:
                            return self._ledger.claim(newcomer.owner, newcomer.costs)
                await asyncio.sleep(pause)

    async def _free_space(self, newcomer: Newcomer) -> float | None:
        """Returns None if there is room now, and else the seconds until the next look."""
        cache, ledger, began = self._cache, self._ledger, time.monotonic()
        ledger.claim_present(newcomer.owner, newcomer.costs)
        await cache.drop_unfinished(self._taken_over_by(newcomer))
        while (short := ledger.shortfall(newcomer.costs)) > 0:
            if victims := cache.victims(short, self._inventory.is_idle):
                if (pause := _time_to_lock(newcomer, victims)) > 0:
                    return pause
                why = f"to make room for {newcomer.what.removesuffix(',')}"
                if not (gone := await cache.remove(victims, why)):
                    return 0
                self.pushed_out.update((snapshot.id, True) for snapshot in gone)
            elif cache.unfinished:
                await cache.drop_unfinished(cache.unfinished)
            else:
                self._check_patience(newcomer)
                self._ask_predictors(newcomer, short)
                # Looking takes a system call for each snapshot, and hits must have the loop.
                return max(_LOOK_AGAIN_SECONDS, 20 * (time.monotonic() - began))
        return None

    def _taken_over_by(self, newcomer: Newcomer) -> list[str]:
        return [
            owner
            for owner in self._cache.unfinished
            if self._ledger.costs_of(owner).keys() - newcomer.costs.keys() == {owner}
        ]

    def _check_patience(self, newcomer: Newcomer) -> None:
        waited = time.monotonic() - newcomer.since
        is_alone = self._reserved.total() == self._reserved[newcomer]
        stuck_refresh = newcomer.replacing and is_alone and waited >= _REFRESH_SECONDS
        if stuck_refresh or waited >= self._patience:
            raise _full(newcomer)

    def _ask_predictors(self, newcomer: Newcomer, short: int) -> None:
        """A model that is loaded keeps its lease, even when no call has used it for days."""
        inventory, now = self._inventory, time.monotonic()
        if not inventory.loaded or self._awaits_reports(newcomer):
            return

        def may_go(snapshot: Snapshot) -> bool:
            in_time = now - newcomer.asked.get(snapshot, now) < _GIVE_WAY_SECONDS
            return (in_time and inventory.is_idle_in_memory(snapshot)) or inventory.is_idle(
                snapshot
            )

        victims = self._cache.victims(short, may_go)
        if victims is None:
            newcomer.asked.clear()
        for snapshot in victims or ():
            if snapshot not in newcomer.asked and inventory.is_idle_in_memory(snapshot):
                newcomer.asked[snapshot] = now
                self._events.publish(Event("release", {"path": snapshot.path}))

    def _awaits_reports(self, newcomer: Newcomer) -> bool:
        """The last reports may be a second old, and victims are to go by their present use."""
        reports = self._inventory.loaded
        if newcomer.old_reports is None:
            newcomer.old_reports, newcomer.reports_due = (
                dict(reports),
                time.monotonic() + _REPORT_SECONDS,
            )
            self._events.publish(Event("report", {}))
        unchanged = (reports.get(sender) is old for sender, old in newcomer.old_reports.items())
        return time.monotonic() < newcomer.reports_due and any(unchanged)


class Space:
    """A reservation, for a fetch that learns on its way how much it needs."""

    def __init__(self, room: Room, newcomer: Newcomer) -> None:
        self._room, self._newcomer = room, newcomer

    @property
    def budget(self) -> int:
        return self._room.disk_stats()["budget"]

    def could_hold(self, total: int) -> bool:
        try:
            self._room.check_fits(self._newcomer, total - sum(self._newcomer.costs.values()))
        except (ModelTooLarge, CacheFull):
            return False
        return True

    async def widen(self, total: int, blobs: Iterable[str] = ()) -> None:
        """To `total` bytes in all. It names the blobs to come, so that a refund deletes them."""
        self._newcomer.costs = {**dict.fromkeys(blobs, 0), **self._newcomer.costs}
        await self._room.widen(self._newcomer, total)

    async def settle(self, costs: Costs) -> None:
        await self._room.settle(self._newcomer, costs)


def _padded(newcomer: Newcomer, total: int) -> Costs:
    """With one more item, which stands for no file and brings the sum up to `total`."""
    costs = newcomer.costs
    return {**costs, digest(newcomer.owner, "pad", len(costs)): max(total - sum(costs.values()), 0)}


def _time_to_lock(newcomer: Newcomer, victims: list[Snapshot]) -> float:
    """How long callers may still be on their way to lock one of these."""
    # Once for each, or a model that is asked for without end would never go.
    fresh = [victim.fresh_until for victim in victims if victim not in newcomer.waited_for]
    newcomer.waited_for.update(victims)
    return max(fresh, default=0) - time.monotonic()


def _full(newcomer: Newcomer) -> CacheFull:
    if newcomer.replacing:
        return CacheFull(
            f"there is no room for {newcomer.what} beside the revision that it is to replace, "
            "which goes on serving: raise --disk-budget, or evict the model and load it again"
        )
    return CacheFull(
        f"there is no room for {newcomer.what}, as what fills the cache is in use or pinned: "
        "try again, release or unpin a model, or raise --disk-budget"
    )
