"""The disk budget: space is reserved before it is written, and idle snapshots are evicted for it.

Bytes count on the ledger from their reservation until their files are deleted.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..base import logs, threads
from ..base.counters import Counters
from ..base.logs import log
from ..contract.errors import ModelInUse, ModelShelfError
from ..contract.sizes import Size
from ..contract.wire import DiskStats
from ..shared.backoff import Clock
from ..shared.bounded import BoundedDict
from ..store import snapshots as disk
from ..store.blobs import Blobs
from ..store.disk_cost import DiskCosts
from ..store.folder import CacheFolder
from ..store.leftovers import Leftover, delete, discard
from ..store.record import Record
from ..store.recovery import Found, Recovered, recover
from ..store.snapshot import Snapshot, holding
from ..store.writeback import Writeback
from .budget import budget_in_bytes
from .index import Index
from .ledger import Costs, Ledger
from .lru import LeastRecentlyUsed
from .reservation import GaveWay, Reservation

# A holder's flock ends without a word to us, so a reservation that waits has to look again.
_LOOK_AGAIN_SECONDS = 0.02
# Few enough that their names, with those of the running fetches, fit in staging's one block.
_RETIRE_AT_ONCE = 32
_REMEMBER_GROWTH_SECONDS = 600
_RETRY_IMMOVABLE_SECONDS = 30

_LEASED = "a timed lease holds it: wait until that expires, or send DELETE /v1/leases/{}"
_REMEDIES = {
    "pin": "it is pinned: unpin it first",
    "process": "a process holds it: try again when that is done with it",
    "sidecar": "a request is working on it: try again",
}

# Given which snapshots may go, it chooses those to evict, or None if they are too few.
ChooseVictims = Callable[[Callable[[Snapshot], bool]], list[Snapshot] | None]
# Called at each look for space while too little is idle, so that holders can be asked to let go.
AskHolders = Callable[[ChooseVictims], None]


class CacheTiming(NamedTuple):
    """In seconds."""

    protection: float = 0.25  # how long a snapshot stays after an answer, for its caller to lock it
    longest_wait: float = 30  # for space
    # An update gives up sooner when no other fetch is running, as the old revision serves on.
    longest_update_wait: float = 2
    give_way_after: float = 2  # when a growing reservation waits behind an earlier one


class DiskCache:
    def __init__(
        self,
        folder: CacheFolder,
        index: Index,
        new_asker: Callable[[], AskHolders],
        counters: Counters,
        timing: CacheTiming,
        clock: Clock,
    ) -> None:
        self.folder, self.blobs, self.disk_costs = folder, Blobs(folder), DiskCosts(folder)
        self._index, self._new_asker, self._counters = index, new_asker, counters
        self._timing, self._clock = timing, clock
        self._ledger, self._order = Ledger(budget=0), LeastRecentlyUsed()
        self._writeback = Writeback()
        self._queue = asyncio.Lock()  # Reservations get their space in the order they came.
        # Held while anything is deleted, so that no reservation counts on a blob that is leaving.
        self._lock = asyncio.Lock()
        self._reserved: Counter[Reservation] = Counter()  # the bytes that each has added
        self._growing: list[Reservation] = []  # the earliest first
        # When, and to what size, each owner's last try grew. Its next try asks for that at once.
        self._grown: BoundedDict[str, tuple[float, int]] = BoundedDict(10_000)
        self._evicted: BoundedDict[str, bool] = BoundedDict(100_000)  # for space, by snapshot id
        self._unfinished: set[str] = set()  # the fetches that an earlier sidecar had begun
        self._leftovers: set[Path] = set()
        # The snapshots whose folders we were not allowed to rename, and when to try each again.
        self._immovable: dict[Snapshot, float] = {}

    # Start and stop

    async def recover(self) -> Recovered:
        """Takes up what the folder holds."""
        recovered = await threads.CACHE_FOLDER.run(recover, self.folder)
        for found in recovered.snapshots:
            self._readmit(found)
        for fetch in recovered.unfinished:
            costs = fetch.record.costs(fetch.id, self.disk_costs)
            kept = {fetch.id, *fetch.whole, *fetch.begun}
            self._ledger.claim(fetch.id, {item: costs[item] for item in kept})
            self.blobs.recover(fetch.whole, time.time_ns(), fetch.begun)
            self._unfinished.add(fetch.id)
        self._keep_counting(recovered.leftovers)
        return recovered

    def count_existing(self, owner: str, costs: Costs) -> None:
        """For a pin or a lease that an earlier sidecar wrote."""
        self._ledger.claim(owner, costs)

    def set_budget(self, setting: Size | None) -> None:
        self._measure_overhead()
        self._ledger.budget = budget_in_bytes(setting, self._ledger.total, self.disk_costs)

    async def stop(self) -> None:
        await self.blobs.stop()
        await self._writeback.finish()

    # Questions

    @property
    def budget(self) -> int:
        return self._ledger.budget

    def usage(self) -> DiskStats:
        reserved = self._reserved.total()
        return {"budget": self.budget, "used": self._ledger.total - reserved, "reserved": reserved}

    def costs_of(self, snapshot: Snapshot) -> Costs:
        return self._ledger.costs_of(snapshot.id)

    def snapshots_with(self, blobs: Collection[str]) -> list[Snapshot]:
        owners = self._ledger.owners_of(set(blobs)) if blobs else []
        return list(filter(None, map(self._index.snapshots.get, owners)))

    def was_evicted(self, snapshot_id: str) -> bool:
        """Whether a snapshot with this id has lately had to make room for another."""
        return snapshot_id in self._evicted

    def is_unfinished(self, owner: str) -> bool:
        return owner in self._unfinished

    def could_hold(self, reservation: Reservation, size: int) -> bool:
        """Whether it could grow to that size, if only the snapshot that it replaces stayed."""
        old = self.costs_of(reservation.replacing) if reservation.replacing else {}
        kept = sum(cost for item, cost in old.items() if item not in reservation.costs)
        return self._ledger.overhead + size + kept <= self.budget

    def check_fits(self, reservation: Reservation, more: int = 0) -> None:
        """Refuses at once what no wait and no eviction would make room for."""
        size = max(reservation.bytes + more, self._last_size(reservation))
        if self._ledger.overhead + size > self.budget:
            raise reservation.too_large(self._ledger.overhead + size, self.budget)
        if not self.could_hold(reservation, size):
            raise reservation.no_room()

    # Adding

    @asynccontextmanager
    async def reserve(self, reservation: Reservation) -> AsyncIterator[None]:
        """The owner keeps the space if the block ends well. Otherwise what it wrote is deleted."""
        owner = reservation.owner
        self.folder.restore()
        if reservation.may_grow:
            reservation.pad_to(self._last_size(reservation))
        with ExitStack() as stack:
            try:
                if reservation.costs.keys() == {owner} and self._fits_now(reservation):
                    self._claim(reservation)  # A lease or a pin waits for no download.
                else:
                    await self._wait_for_space(reservation)
                    stack.enter_context(holding(reservation.replacing))
                yield
            except BaseException as error:
                if not (reservation.resumable and isinstance(error, asyncio.CancelledError)):
                    async with self._lock:
                        await self._delete([owner])
                raise
            finally:
                del self._reserved[reservation]

    async def grow(self, reservation: Reservation, total: int, blobs: Iterable[str] = ()) -> None:
        """To `total` bytes in all. It names the blobs to come, so that a failure deletes them."""
        reservation.costs = {**dict.fromkeys(blobs, 0), **reservation.costs}
        reservation.pad_to(total)
        self._grown[reservation.owner] = self._clock(), reservation.bytes
        self.check_fits(reservation)
        self._growing.append(reservation)
        try:
            await self._wait_for_space(reservation)
        finally:
            self._growing.remove(reservation)

    async def publish(
        self, reservation: Reservation, record: Record, check: Callable[[Path], None]
    ) -> Snapshot:
        """Makes a snapshot of whole blobs, if `check` accepts its files. It serves nothing yet."""
        owner = reservation.owner
        if reservation.may_grow:
            costs = await threads.CACHE_FOLDER.run(record.costs, owner, self.disk_costs)
            await self._shrink(reservation, costs)
        folder = await threads.CACHE_FOLDER.run(disk.publish, self.folder, owner, record, check)
        snapshot = record.snapshot(folder)
        self.add(snapshot)
        self._evicted.pop(owner, None)
        if any(map(self.blobs.is_corrupt, self.costs_of(snapshot))):  # found during the fetch
            self._index.mark_damaged(snapshot)
        return snapshot

    def add(self, snapshot: Snapshot) -> None:
        """A local model needs no more than this, as its files stay where they are."""
        self._admit(snapshot, frozenset())
        self.protect_briefly(snapshot)

    def protect_briefly(self, snapshot: Snapshot) -> None:
        """From eviction, until whoever asked for it has had time to lock it."""
        snapshot.protected_until = self._clock() + self._timing.protection

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot.folder:
            self._order.use(snapshot.id)
            self._writeback.stamp(snapshot.folder)

    def rank_like(self, new: Snapshot, old: Snapshot) -> None:
        """Gives it the old one's place in the order of eviction, as an update is not a use."""
        if new.folder and old.folder and self._index.has(new) and self._index.has(old):
            self._order.put_after(new.id, old.id)
            self._writeback.stamp_like(new.folder, old.folder)

    # Removing

    def release(self, owner: str) -> None:
        """Gives back the space of a pin or a lease, whose file has been deleted."""
        self._ledger.release(owner)
        self._measure_overhead()

    async def evict(self, what: str, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
        """Removes all of these or, if one is held, none."""
        self.folder.restore()
        async with self._lock:
            present = list(filter(self._index.has, snapshots))
            for snapshot in present:
                if holder := next(self._index.holders(snapshot), None):
                    remedy = _REMEDIES.get(holder, _LEASED.format(holder))
                    raise ModelInUse(f"cannot evict {what} version {snapshot.version}, as {remedy}")
            removed = await self._remove(present, "on request")
        if stuck := [snapshot for snapshot in present if snapshot in self._immovable]:
            raise ModelShelfError(
                f"cannot evict {what}, as the sidecar may not move {stuck[0].folder}: "
                "give the sidecar's user that folder back"
            )
        return removed

    async def tidy(self) -> None:
        """Removes what is stale, and what a lowered budget has no room for, once it is idle."""
        async with self._lock:
            stale = list(filter(self._is_of_no_use, self._index.stale))
            await self._remove(stale, "as its source has moved on")
            if self._ledger.shortfall({}) > 0:
                await self._delete_unfinished(self._unfinished)
            if (short := self._ledger.shortfall({})) > 0:
                victims = self._victims(short, self._index.is_idle)
                everything = [self._index.snapshots[key] for key in self._order]
                await self._remove(victims or everything, "to get under the budget")

    async def drop_unfinished(self, owner: str) -> None:
        async with self._lock:
            await self._delete_unfinished([owner])

    async def retry_leftovers(self) -> None:
        """Someone may have deleted them since, or have given us the right to."""
        for path in list(self._leftovers):
            if await threads.CACHE_FOLDER.run(delete, path):
                self._leftovers.remove(path)
                self.release(str(path))

    # Finding space

    async def _wait_for_space(self, reservation: Reservation) -> None:
        """A miss keeps its place in the queue. An update, which can wait, lets misses pass.

        One that grows passes the queue, where others may be waiting for the space that it holds.
        """
        is_growing, is_update = reservation in self._growing, reservation.replacing is not None
        for_the_whole_wait = self._queue if not (is_growing or is_update) else nullcontext()
        for_each_look = self._queue if is_update and not is_growing else nullcontext()
        wait = _Wait(self._clock(), self._new_asker(), set())
        async with for_the_whole_wait:
            while True:
                async with for_each_look, self._lock:
                    # Only during a look, or two updates could hold each other's space.
                    with holding(reservation.replacing):
                        if (pause := await self._evict_for(reservation, wait)) is None:
                            return self._claim(reservation)
                is_late = self._clock() - wait.since > self._timing.give_way_after
                if is_growing and is_late and self._growing[0] is not reservation:
                    raise GaveWay
                await asyncio.sleep(pause)

    async def _evict_for(self, reservation: Reservation, wait: "_Wait") -> float | None:
        """Returns None if there is room now, and otherwise the seconds until the next look."""
        ledger, began = self._ledger, self._clock()
        ledger.claim_present(reservation.owner, reservation.costs)
        await self._delete_unfinished(self._taken_over_by(reservation))
        while (short := ledger.shortfall(reservation.costs)) > 0:
            if victims := self._victims(short, self._index.is_idle):
                if (pause := wait.protected_until(victims) - self._clock()) > 0:
                    return pause
                why = f"to make room for {reservation.what.removesuffix(',')}"
                if not (evicted := await self._remove(victims, why)):
                    return 0
                self._evicted.update((snapshot.id, True) for snapshot in evicted)
            elif self._unfinished:
                await self._delete_unfinished(self._unfinished)
            elif self._clock() - wait.since >= self._longest_wait(reservation):
                raise reservation.no_room()
            else:
                wait.ask_holders(partial(self._victims, short))
                # Looking takes a system call for each snapshot, and hits must have the loop.
                return max(_LOOK_AGAIN_SECONDS, 20 * (self._clock() - began))
        return None

    def _longest_wait(self, reservation: Reservation) -> float:
        timing, is_alone = self._timing, self._reserved.total() == self._reserved[reservation]
        if reservation.replacing and is_alone:
            return min(timing.longest_update_wait, timing.longest_wait)
        return timing.longest_wait

    def _last_size(self, reservation: Reservation) -> int:
        grown_at, size = self._grown.get(reservation.owner, (0, 0))
        return size if self._clock() - grown_at < _REMEMBER_GROWTH_SECONDS else 0

    def _fits_now(self, reservation: Reservation) -> bool:
        return self._ledger.shortfall(reservation.costs) <= 0

    def _claim(self, reservation: Reservation) -> None:
        self._reserved[reservation] += self._ledger.claim(reservation.owner, reservation.costs)

    async def _shrink(self, reservation: Reservation, costs: Costs) -> None:
        """Leaves the owner with just these, and deletes the blobs that only it had besides."""
        owner = reservation.owner
        async with self._lock:
            unneeded = set(self._ledger.freed_by([owner])).difference(costs)
            self._keep_counting(await self.blobs.delete(unneeded))
            self._ledger.release(owner)
            self._ledger.claim(owner, costs)
        self._reserved[reservation] = min(self._reserved[reservation], sum(costs.values()))

    def _victims(self, short: int, may_go: Callable[[Snapshot], bool]) -> list[Snapshot] | None:
        snapshots, now = self._index.snapshots, self._clock()
        movable = (key for key in self._order if self._immovable.get(snapshots[key], 0) <= now)
        chosen = self._ledger.victims(short, (key for key in movable if may_go(snapshots[key])))
        return None if chosen is None else [snapshots[key] for key in chosen]

    def _taken_over_by(self, reservation: Reservation) -> list[str]:
        """The unfinished fetches that it continues, and so has claimed all the blobs of."""
        return [
            owner
            for owner in self._unfinished
            if self._ledger.costs_of(owner).keys() - reservation.costs.keys() == {owner}
        ]

    # Bookkeeping

    def _readmit(self, found: Found) -> None:
        record, snapshot = found.record, found.record.snapshot(found.folder)
        costs = record.costs(snapshot.id, self.disk_costs, found.record_bytes)
        if found.damaged:  # It shares nothing, serves nothing, and goes once it is idle.
            snapshot.damaged = True
            self._ledger.claim(snapshot.id, {snapshot.id: sum(costs.values())})
            self._admit(snapshot, frozenset({disk.Mark.FLUSHED}))
        else:
            snapshot.verified = not found.unverified
            self._ledger.claim(snapshot.id, costs)
            self.blobs.recover((f.blob for f in record.files if f.blob), found.published_ns)
            self._admit(snapshot, found.marks)

    def _admit(self, snapshot: Snapshot, marks: frozenset[str]) -> None:
        self._index.add(snapshot, marks)
        if snapshot.folder:
            self._order.use(snapshot.id)
            if disk.Mark.FLUSHED not in marks:
                self._writeback.flush(snapshot.folder)

    def _is_of_no_use(self, stale: Snapshot) -> bool:
        """The sound files of a damaged snapshot spare a download when it is fetched again."""
        is_needed = stale.damaged and self._index.model_of(stale).is_damaged(stale.version)
        return not is_needed and stale.protected_until <= self._clock()

    async def _remove(self, snapshots: Sequence[Snapshot], why: str) -> list[Snapshot]:
        """Returns those that nobody held."""
        removed = []
        for start in range(0, len(snapshots), _RETIRE_AT_ONCE):
            batch = [s for s in snapshots[start : start + _RETIRE_AT_ONCE] if self._retire(s, why)]
            await self._delete([snapshot.id for snapshot in batch if snapshot.folder])
            removed += batch
        return removed

    def _retire(self, snapshot: Snapshot, why: str) -> bool:
        """Takes it out of the index and moves it to staging, unless someone holds it."""
        if not (self._index.has(snapshot) and self._index.is_idle(snapshot)):
            return False
        if snapshot.folder:
            if not self._move_to_staging(snapshot):
                return False
            self._order.forget(snapshot.id)
            self._writeback.forget(snapshot.folder)
            self._counters.disk.evictions += snapshot not in self._index.stale
            name, version = self._index.model_of(snapshot).name, snapshot.version
            message = f"evicted {name!r} version {version} {why}"
            logs.event("eviction", name, message, version=version, bytes=snapshot.size, reason=why)
        self._immovable.pop(snapshot, None)
        self._index.remove(snapshot)
        return True

    def _move_to_staging(self, snapshot: Snapshot) -> bool:
        assert snapshot.folder
        try:
            return disk.retire(self.folder, snapshot.folder)
        except OSError as error:
            if snapshot not in self._immovable:
                log.warning("cannot evict %s: %s", snapshot.folder, error.strerror)
            self._immovable[snapshot] = self._clock() + _RETRY_IMMOVABLE_SECONDS
            return False

    async def _delete_unfinished(self, owners: Iterable[str]) -> None:
        dropped = self._unfinished.intersection(owners)
        self._unfinished -= dropped
        await self._delete(list(dropped))

    async def _delete(self, owners: Sequence[str]) -> None:
        """Deletes what they have in staging, and the blobs that only they have. Needs the lock."""
        if not owners:
            return
        try:
            blobs = set(self._ledger.freed_by(owners)).difference(owners)
            self._keep_counting(await self.blobs.delete(blobs))
            staged = [self.folder.staging / owner for owner in owners]
            self._keep_counting(await threads.CACHE_FOLDER.run(discard, self.folder, staged))
        finally:
            for owner in owners:
                self._ledger.release(owner)
            self._measure_overhead()

    def _keep_counting(self, leftovers: list[Leftover]) -> None:
        for path, size in leftovers:
            log.warning("cannot delete %s, which takes of the budget until you delete it", path)
            self._leftovers.add(path)
            self._ledger.claim(str(path), {str(path): size})
            if path.parent == self.folder.blobs:  # No new blob can be written under that key.
                self.blobs.mark_corrupt(path.name)

    def _measure_overhead(self) -> None:
        self._ledger.overhead = self.disk_costs.overhead(self._ledger.item_count)


class _Wait(NamedTuple):
    """One reservation's wait for space."""

    since: float
    ask_holders: AskHolders
    waited_for: set[Snapshot]

    def protected_until(self, victims: list[Snapshot]) -> float:
        """Each is waited for only once, or a model that is asked for without end would never go."""
        times = [victim.protected_until for victim in victims if victim not in self.waited_for]
        self.waited_for.update(victims)
        return max(times, default=0)
