"""The snapshots on disk, in the policy's order and on the ledger, and their removal.

Everything is decided on the event loop with no `await` in between; files are deleted afterwards,
in a thread, and their bytes count until they are gone.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence

from ..base import logs
from ..base.logs import log
from ..contract.errors import BadRequest, ModelInUse
from ..contract.sizes import Size, format_size
from ..fetch.blobs import Blobs
from ..store import snapshots as disk
from ..store.disk_cost import Blocks
from ..store.folder import CacheFolder
from ..store.recovery import Found
from ..store.snapshot import Snapshot
from ..store.unfinished import Unfinished
from ..store.writeback import Writeback
from .index import Inventory
from .ledger import Costs, Ledger
from .lru import LeastRecentlyUsed

# Few enough that their names, with those of the running fetches, fit in staging's one block.
_RETIRE_AT_ONCE = 32

_LEASED = "a timed lease holds it: wait until that expires, or send DELETE /v1/leases/{}"
_REMEDIES = {
    "pin": "it is pinned: unpin it first",
    "process": "a process holds it: try again when that is done with it",
    "sidecar": "a request is working on it: try again",
}


class Cache:
    def __init__(
        self, folder: CacheFolder, inventory: Inventory, blobs: Blobs, fresh_seconds: float
    ) -> None:
        self.blocks = Blocks(folder)
        self.ledger = Ledger(budget=0)
        self.writeback = Writeback()
        self.evictions = 0
        self.unfinished: set[str] = set()  # the owners of what an earlier sidecar had begun
        self.folder, self._inventory, self._blobs = folder, inventory, blobs
        self._fresh_seconds = fresh_seconds
        self._order = LeastRecentlyUsed()
        # Keeps a newcomer from counting on a blob that is on its way out.
        self.deleting = asyncio.Lock()

    def set_budget(self, size: Size | None) -> None:
        """By default, half of the space that the cache can have."""
        self._measure_overhead()
        available = self.ledger.total + self.blocks.volume_free()
        self.ledger.budget = size.bytes_of(self.blocks.volume_size()) if size else available // 2
        if self.ledger.budget < self.blocks.least_budget:
            larger = "give --disk-budget a larger size, with its unit, such as 20GiB"
            raise BadRequest(
                f"a disk budget of {format_size(self.ledger.budget)} does not hold the cache's own "
                f"records: {larger if size else f'free some space for {self.folder.root}'}"
            )
        if self.ledger.budget > available:
            log.warning("the volume has only %s for the cache's budget", format_size(available))

    def admit(self, snapshot: Snapshot, marks: frozenset[disk.Mark] = frozenset()) -> None:
        self._inventory.add(snapshot, marks)
        if snapshot.folder:
            self._order.use(snapshot.id)
            if disk.Mark.FLUSHED not in marks:
                self.writeback.flush(snapshot.folder)

    def readmit(self, found: Found) -> Snapshot:
        record, snapshot = found.record, found.record.snapshot(found.folder)
        costs = record.costs(snapshot.id, self.blocks, found.record_bytes)
        if found.damaged:  # It shares nothing, answers for nothing, and goes once it is idle.
            snapshot.damaged = True
            self.ledger.claim(snapshot.id, {snapshot.id: sum(costs.values())})
            self.admit(snapshot, frozenset({disk.Mark.FLUSHED}))
        else:
            self.ledger.claim(snapshot.id, costs)
            self._blobs.recovered(
                (file.blob for file in record.files if file.blob), found.published_ns
            )
            self.admit(snapshot, found.marks)
        return snapshot

    def readmit_unfinished(self, fetch: Unfinished) -> None:
        costs = fetch.record.costs(fetch.id, self.blocks)
        kept = {fetch.id, *fetch.whole, *fetch.begun}
        self.ledger.claim(fetch.id, {item: costs[item] for item in kept})
        self._blobs.recovered(fetch.whole, time.time_ns(), fetch.begun)
        self.unfinished.add(fetch.id)

    async def drop_unfinished(self, owners: Iterable[str]) -> None:
        """The caller holds `deleting`."""
        dropped = self.unfinished.intersection(owners)
        self.unfinished -= dropped
        await self._delete(list(dropped))

    def leave_alone(self, snapshot: Snapshot) -> None:
        """For a moment, in which a caller can lock it."""
        snapshot.fresh_until = time.monotonic() + self._fresh_seconds

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot.folder:
            self._order.use(snapshot.id)
            self.writeback.stamp(snapshot.folder)

    def victims(self, short: int, may_go: Callable[[Snapshot], bool]) -> list[Snapshot] | None:
        """The snapshots to remove for `short` bytes. None if all that may go are too few."""
        snapshots = self._inventory.snapshots
        chosen = self.ledger.victims(short, (key for key in self._order if may_go(snapshots[key])))
        return None if chosen is None else [snapshots[key] for key in chosen]

    async def refund(self, owner: str) -> None:
        """Deletes what a failed write left, and gives back its space."""
        async with self.deleting:
            await self._delete([owner])

    async def settle(self, owner: str, costs: Costs) -> None:
        """Leaves the owner with just these, and deletes the blobs that only it had besides."""
        async with self.deleting:
            await self._blobs.delete(set(self.ledger.freed_by([owner])).difference(costs))
            self.ledger.release(owner)
            self.ledger.claim(owner, costs)

    def release(self, owner: str) -> None:
        """Gives back the space of something that has been deleted."""
        self.ledger.release(owner)
        self._measure_overhead()

    async def evict(self, what: str, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
        """Removes all of these or, if one is held, none."""
        self.folder.restore()
        async with self.deleting:
            present = list(filter(self._inventory.has, snapshots))
            for snapshot in present:
                if holder := next(self._inventory.holders(snapshot), None):
                    remedy = _REMEDIES.get(holder, _LEASED.format(holder))
                    raise ModelInUse(f"cannot evict {what} version {snapshot.version}, as {remedy}")
            return await self.remove(present, "on request")

    async def tidy(self) -> None:
        """Removes what is stale, and what a lowered budget has no room for, once it is idle."""
        async with self.deleting:
            now = time.monotonic()
            useless = filter(self._inventory.is_of_no_use, self._inventory.stale)
            stale = [snapshot for snapshot in useless if snapshot.fresh_until <= now]
            await self.remove(stale, "as its source has moved on")
            if self.ledger.shortfall({}) > 0:
                await self.drop_unfinished(self.unfinished)
            if (short := self.ledger.shortfall({})) > 0:
                victims = self.victims(short, self._inventory.is_idle)
                everything = [self._inventory.snapshots[key] for key in self._order]
                await self.remove(victims or everything, "to get under the budget")

    def _measure_overhead(self) -> None:
        self.ledger.overhead = self.blocks.overhead(self.ledger.item_count)

    async def remove(self, snapshots: Sequence[Snapshot], why: str) -> list[Snapshot]:
        """Returns those that nobody held. The caller holds `deleting`."""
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
            if not disk.retire(self.folder, snapshot.folder):
                return False
            self._order.forget(snapshot.id)
            self.writeback.forget(snapshot.folder)
            self.evictions += snapshot not in self._inventory.stale
            name, version = self._inventory.name_of(snapshot), snapshot.version
            told = f"evicted {name!r} version {version} {why}"
            logs.note("eviction", name, told, version=version, bytes=snapshot.size, reason=why)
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
            disk.delete(self.folder.staging / owner)
