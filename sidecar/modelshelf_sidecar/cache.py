"""Makes room under the budget: reservations, and the evictions that they take.

Everything is decided on the event loop with no `await` in between; files are deleted afterwards,
in a thread, and their bytes count until they are gone.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from .blobs import Blobs
from .contract.errors import BadRequest, CacheFull, ModelInUse, ModelTooLarge
from .contract.sizes import Size, format_size
from .contract.wire import DiskStats
from .inventory import Inventory
from .ledger import Costs, Ledger
from .policy import LeastRecentlyUsed
from .snapshot import Snapshot
from .store import snapshots as disk
from .store.blocks import Blocks
from .store.folder import CacheFolder
from .store.writeback import Writeback

log = logging.getLogger(__name__)

# Few enough that their names, with those of the running fetches, fit in staging's one block.
_RETIRE_AT_ONCE = 32
# A holder's flock ends without a word to us, so a newcomer that waits has to look again.
_LOOK_AGAIN_SECONDS = 0.05

_REMEDIES = {
    "pin": "it is pinned: unpin it first",
    "process": "a process holds it: try again when that is done with it",
    "sidecar": "a request is working on it: try again",
}


@dataclass(frozen=True)
class Patience:
    fresh_seconds: float = 0.25  # how long an answer is left alone, for its caller to lock it
    queue_seconds: float = 30.0  # how long a newcomer waits for room


class Cache:
    def __init__(
        self, folder: CacheFolder, inventory: Inventory, blobs: Blobs, patience: Patience
    ) -> None:
        self.blocks = Blocks(folder)
        self.ledger = Ledger(budget=0)
        self.writeback = Writeback()
        self.evictions = 0
        self._folder, self._inventory, self._blobs = folder, inventory, blobs
        self._patience = patience
        self._order = LeastRecentlyUsed()
        self._reserved = 0
        self._queue = asyncio.Lock()  # first come, first served
        # Keeps a newcomer from counting on a blob that is on its way out.
        self._deleting = asyncio.Lock()

    def set_budget(self, size: Size | None) -> None:
        """By default, half of the space that the cache can have."""
        self._measure_overhead()
        available = self.ledger.total + self.blocks.volume_free()
        self.ledger.budget = size.bytes_of(self.blocks.volume_size()) if size else available // 2
        if self.ledger.budget < self.blocks.least_budget:
            raise BadRequest(
                f"a disk budget of {format_size(self.ledger.budget)} does not hold the cache's own "
                "records: give --disk-budget a larger size, with its unit, such as 20GiB"
            )
        if self.ledger.budget > available:
            log.warning("the volume has only %s for the cache's budget", format_size(available))

    def disk_stats(self) -> DiskStats:
        used = self.ledger.total - self._reserved
        return {"budget": self.ledger.budget, "used": used, "reserved": self._reserved}

    def admit(self, snapshot: Snapshot, marks: frozenset[disk.Mark] = frozenset()) -> None:
        self._inventory.add(snapshot, marks)
        if snapshot.folder:
            self._order.use(snapshot.id)
            if disk.Mark.FLUSHED not in marks:
                self.writeback.flush(snapshot.folder)

    def use(self, snapshot: Snapshot) -> None:
        snapshot.fresh_until = time.monotonic() + self._patience.fresh_seconds
        if snapshot.folder:
            self._order.use(snapshot.id)
            self.writeback.stamp(snapshot.folder)

    def deadline(self) -> float:
        return time.monotonic() + self._patience.queue_seconds

    def check_fits(self, what: str, costs: Costs, beside: Snapshot | None = None) -> None:
        """Refuses at once what no wait and no eviction would make room for."""
        budget = format_size(self.ledger.budget)
        needed = self.ledger.overhead + sum(costs.values())
        if needed > self.ledger.budget:
            raise ModelTooLarge(
                f"{what} needs {format_size(needed)} of disk with the cache's records "
                f"({needed:,} bytes), and the whole budget is {budget}: raise --disk-budget"
            )
        both = {**self.ledger.costs_of(beside.id), **costs} if beside else costs
        if self.ledger.overhead + sum(both.values()) > self.ledger.budget:
            raise CacheFull(
                f"{what} does not fit in {budget} beside the revision that it is to replace, "
                "which goes on serving: raise --disk-budget, or evict the model and load it again"
            )

    @asynccontextmanager
    async def reservation(
        self, what: str, owner: str, costs: Costs, deadline: float
    ) -> AsyncIterator[None]:
        """Space to write in. The owner keeps it if the block ends well, else it is refunded."""
        added = 0
        try:
            if costs.keys() == {owner} and self.ledger.shortfall(costs) <= 0:
                added = self.ledger.claim(owner, costs)  # A lease on a hit waits for no download.
            else:
                async with self._queue:
                    added = await self._make_room(what, owner, costs, deadline)
            self._reserved += added
            yield
        except BaseException:
            async with self._deleting:
                await self._delete([owner])
            raise
        finally:
            self._reserved -= added

    def release(self, owner: str) -> None:
        """Gives back the space of something that has been deleted."""
        self.ledger.release(owner)
        self._measure_overhead()

    async def evict(self, what: str, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
        """Removes all of these or, if one is held, none."""
        async with self._deleting:
            present = list(filter(self._inventory.has, snapshots))
            for snapshot in present:
                if holder := next(self._inventory.holders(snapshot), None):
                    remedy = _REMEDIES.get(holder, f"the lease {holder} holds it: end that first")
                    raise ModelInUse(f"cannot evict {what} version {snapshot.version}, as {remedy}")
            return await self._remove(present, "on request")

    async def tidy(self) -> None:
        """Removes what is stale, and what a lowered budget has no room for, once it is idle."""
        async with self._deleting:
            now = time.monotonic()
            stale = [snapshot for snapshot in self._inventory.stale if snapshot.fresh_until <= now]
            await self._remove(stale, "as its source has moved on")
            if (short := self.ledger.shortfall({})) > 0:
                victims = self.ledger.victims(short, self._idle())
                chosen = self._snapshots(list(self._idle()) if victims is None else victims)
                await self._remove(chosen, "to get under the budget")

    async def _make_room(self, what: str, owner: str, costs: Costs, deadline: float) -> int:
        waited_for: set[Snapshot] = set()
        while True:
            async with self._deleting:
                self.ledger.claim_present(owner, costs)
                victims = self.ledger.victims(self.ledger.shortfall(costs), self._idle())
                if victims == []:
                    return self.ledger.claim(owner, costs)
                if victims is None:
                    if time.monotonic() >= deadline:
                        raise CacheFull(
                            f"there is no room for {what}, as what fills the cache is in use or "
                            "pinned: try again, release or unpin a model, or raise --disk-budget"
                        )
                    pause = _LOOK_AGAIN_SECONDS
                else:
                    # Once for each, or a model that is asked for without end would never go.
                    chosen = self._snapshots(victims)
                    fresh = [s.fresh_until for s in chosen if s not in waited_for]
                    waited_for.update(chosen)
                    pause = max(fresh, default=0) - time.monotonic()
                    if pause <= 0:
                        await self._remove(chosen[:_RETIRE_AT_ONCE], f"to make room for {what}")
            await asyncio.sleep(max(pause, 0))

    def _measure_overhead(self) -> None:
        self.ledger.overhead = self.blocks.overhead(self.ledger.item_count)

    def _idle(self) -> Iterator[str]:
        inventory = self._inventory
        return (key for key in self._order if inventory.is_idle(inventory.snapshots[key]))

    def _snapshots(self, ids: Sequence[str]) -> list[Snapshot]:
        return [self._inventory.snapshots[snapshot_id] for snapshot_id in ids]

    async def _remove(self, snapshots: Sequence[Snapshot], why: str) -> list[Snapshot]:
        """Returns those that nobody held."""
        removed = []
        for start in range(0, len(snapshots), _RETIRE_AT_ONCE):
            batch = [s for s in snapshots[start : start + _RETIRE_AT_ONCE] if self._retire(s, why)]
            await self._delete([snapshot.id for snapshot in batch if snapshot.folder])
            removed += batch
        return removed

    def _retire(self, snapshot: Snapshot, why: str) -> bool:
        if not (self._inventory.has(snapshot) and self._inventory.is_idle(snapshot)):
            return False
        if snapshot.folder:
            if not disk.retire(self._folder, snapshot.folder):
                return False
            self._order.forget(snapshot.id)
            self.writeback.forget(snapshot.folder)
            self.evictions += snapshot not in self._inventory.stale
            log.info("evicted %s version %d %s", snapshot.source, snapshot.version, why)
        self._inventory.remove(snapshot)
        return True

    async def _delete(self, owners: Sequence[str]) -> None:
        if not owners:
            return
        try:
            await self._blobs.delete(set(self.ledger.freed_by(owners)).difference(owners))
            await asyncio.to_thread(self._delete_staged, owners)
        finally:
            for owner in owners:
                self.ledger.release(owner)
            self._measure_overhead()

    def _delete_staged(self, owners: Sequence[str]) -> None:
        for owner in owners:
            disk.delete(self._folder.staging / owner)
