"""The loaded models, in an LRU under a budget of bytes. One in use is never unloaded.

Decisions are made under one short lock. Unloading happens outside it, and a model's bytes count
until that is done.
"""

import gc
import logging
import os
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, CacheFull, ModelInUse

from .._sidecar.lease import Copy, Key, Lease
from .._threads.pool import Workers
from .budget import Budget
from .meter import Gauge

log = logging.getLogger("modelshelf")

# A user is the id of its thread, which tells a forked child whose calls it has inherited.
ON_EVENT_LOOP = 0

ROOM_WAIT_SECONDS = 30.0
_BACKGROUND_UNLOADS = 16
_UNRETURNED_SHARE = 32  # a collection is due when 1/32 of the budget has not come back

# One for the process, and held across a fork, so that a child never sees half of a change.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@dataclass(eq=False, slots=True)
class Resident:
    """A loaded model. It keeps its lease, since its weights may be mapped from the files."""

    model: Any
    lease: Lease
    size: int = 0
    growth: int = 0
    keys: set[Key] = field(default_factory=set)  # what it answers for
    users: list[int] = field(default_factory=list)
    hits: int = 0
    batching: tuple[int, float] | None = None  # the size and the delay

    def has(self, path: str) -> bool:
        leases = self.lease, *(part for _, part in self.lease._all_parts())
        return any(str(lease.path) == path for lease in leases)


class Memory:
    def __init__(self, budget: Budget, gauge: Gauge, unloaders: list[Callable[[Any], object]]):
        self.budget = budget
        self.changed = False  # since the last report
        self._gauge, self._unloaders = gauge, unloaders
        # The least recently used first.
        self._residents: OrderedDict[Copy, Resident] = OrderedDict()
        self._serving: dict[Key, Resident] = {}
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.hits = self.evictions = 0
        self._loaded: int = sum(resident.size for resident in self._residents.values())
        self._reserved: int = 0  # for loads that are running
        self._leaving: int = 0  # of models that are being unloaded
        self._waiting = 0
        self._unloading: Counter[str] = Counter()
        self._room: threading.Condition = threading.Condition(_lock)
        self._background = Workers("unload", _BACKGROUND_UNLOADS if self._gauge.is_blind else 1)

    @property
    def used(self) -> int:
        return self._loaded + self._reserved + self._leaving

    @property
    def is_unloading(self) -> bool:
        return bool(self._unloading)

    @property
    def count(self) -> int:
        return len(self._residents)

    def acquire(self, key: Key, user: int, hit: bool = True) -> Resident | None:
        """The model if it is loaded, kept until `release`."""
        with _lock:
            if resident := self._serving.get(key):
                resident.users.append(user)
                if hit:
                    resident.hits += 1
                    self.hits += 1
                    self._residents.move_to_end(resident.lease._copy)
            return resident

    def share(self, resident: Resident, user: int) -> None:
        """Adds a user to a model that the caller has acquired."""
        with _lock:
            resident.users.append(user)

    def release(self, resident: Resident, user: int) -> None:
        with _lock:
            resident.users.remove(user)
            if resident.users:
                return
            if self._waiting:
                self._room.notify_all()
            if not resident.keys:
                self._retire(resident)
                chore = partial(self._unload, [resident])
            elif self._loaded > self.budget.bytes:  # Those in use kept it over the budget.
                chore = partial(self.trim)
            else:
                return
        if user == ON_EVENT_LOOP or self._gauge.is_blind:  # A server takes its time.
            self._background.submit(chore)
        else:
            chore()

    def copy_for(self, key: Key) -> Copy | None:
        resident = self._serving.get(key)
        return resident.lease._copy if resident else None

    def reuse(self, key: Key, lease: Lease, user: int) -> Resident | None:
        """Lets the lease's revision answer for the key, if it is loaded under another."""
        with _lock:
            if not (resident := self._residents.get(lease._copy)):
                return None
            resident.users.append(user)
            leaving = self._assign(key, resident)
        self._unload(leaving)
        return resident

    def reserve(self, size: int) -> bool:
        """Unloads what it takes to fit `size`. False if that would take a wait."""
        while True:
            with _lock:
                self.check_open()
                if self.used + size <= self.budget.bytes:
                    self._reserved += size
                    return True
                if not (victims := self._enough_victims(size)):
                    return False
                self._evict(victims)
            self._unload(victims)

    def wait_for_room(self, what: str, size: int) -> None:
        deadline = time.monotonic() + ROOM_WAIT_SECONDS
        with _lock:
            while self.used + min(size, self.budget.bytes) > self.budget.bytes:
                if self._closed or self._enough_victims(size):
                    return
                # Waiting for another's load is not being stuck.
                if self._reserved or self._leaving:
                    deadline = time.monotonic() + ROOM_WAIT_SECONDS
                elif time.monotonic() >= deadline:
                    raise CacheFull(
                        f"there is no room for {what} in {self.budget}, as the models that "
                        "fill it are in use: try again, or raise memory_budget"
                    )
                self._waiting += 1
                self._room.wait(min(deadline - time.monotonic(), 1))  # The budget can change, too.
                self._waiting -= 1

    @contextmanager
    def filling(self, size: int) -> Iterator[Callable[[Key, Resident], None]]:
        """Gives a function that puts a model in reserved room. Unused, the room is given back."""
        reserved = size

        def admit(key: Key, resident: Resident) -> None:
            nonlocal reserved
            with _lock:
                self._reserved, reserved = self._reserved - reserved, 0
                self._loaded += resident.size
                self._residents[resident.lease._copy] = resident
                leaving = self._assign(key, resident)
            self._unload(leaving)
            self.trim()  # It may have turned out larger than was expected.

        try:
            yield admit
        finally:
            with _lock:
                self._reserved -= reserved
                self._room.notify_all()

    def discard(self, resident: Resident) -> None:
        """Unloads a model that was never admitted, and leaves its lease to the caller."""
        with self._gauge.unloading(resident.size, resident.growth, tolerance=0):
            self._drop_model(resident)

    def trim(self) -> None:
        with _lock:
            leaving = self._evict(self._victims(self._shortfall(0)))
        self._unload_unhurried(leaving)

    def give_way(self, path: str) -> None:
        """Unloads the model at this path if it is idle, as the disk has a better use for it."""
        with _lock:
            idle = (r for r in self._residents.values() if not r.users)
            leaving = self._evict([r for r in idle if r.has(path)])
        self._unload_unhurried(leaving)

    def forget(self, key: Key) -> None:
        with _lock:
            leaving = self._assign(key, None)
        self._unload(leaving)

    def evict(self, name: str, version: int | str | None) -> None:
        """Unloads one version, the latest (None) or "all"; or nothing, if one of them is in use."""
        with _lock:
            chosen = [
                resident
                for resident in self._residents.values()
                if resident.lease.name == name
                and (version in ("all", resident.lease.version) or (name, version) in resident.keys)
            ]
            if any(resident.users for resident in chosen):
                raise ModelInUse(f"this predictor is using {name!r}: evict it when that call ends")
            leaving = self._evict(chosen)
        self._unload(leaving, thorough=True)
        with _lock:  # Another thread may be unloading it, and its lease ends only then.
            self._room.wait_for(lambda: not self._unloading[name], ROOM_WAIT_SECONDS)

    def serving(self) -> list[tuple[Key, Resident]]:
        """The least recently used first."""
        with _lock:
            return [(key, r) for r in self._residents.values() for key in r.keys]

    def check_open(self) -> None:
        if self._closed:
            raise BadRequest("this predictor is closed: make a new one")

    def close(self) -> None:
        """A model that is in use goes when its last call ends."""
        with _lock:
            self._closed = True
            leaving = [r for key in list(self._serving) for r in self._assign(key, None)]
            self._room.notify_all()
        self._unload(leaving, thorough=True)
        self.budget.close()

    def after_fork(self) -> None:
        """The child keeps the models, and the calls of the one thread that it has."""
        for resident in self._residents.values():
            resident.users[:] = [user for user in resident.users if user == threading.get_ident()]
            resident.hits = 0
        self._start_afresh()
        self.budget.after_fork()

    def _enough_victims(self, size: int) -> list[Resident]:
        short = self._shortfall(min(size, self.budget.bytes))
        victims = self._victims(short)
        return victims if sum(victim.size for victim in victims) >= short else []

    def _shortfall(self, size: int) -> int:
        return self._loaded + self._reserved + size - self.budget.bytes

    def _victims(self, short: int) -> list[Resident]:
        """The idle models that free `short` bytes, or all of them."""
        victims = []
        for resident in self._residents.values():
            if short <= 0:
                break
            if not resident.users:
                victims.append(resident)
                short -= resident.size
        return victims

    def _evict(self, idle: list[Resident]) -> list[Resident]:
        for resident in idle:
            while resident.keys:
                del self._serving[resident.keys.pop()]
            self._retire(resident)
        self.evictions += len(idle)
        return idle

    def _assign(self, key: Key, resident: Resident | None) -> list[Resident]:
        """Returns the model that answered before, if it is now to be unloaded."""
        self.changed = True
        if earlier := self._serving.pop(key, None):
            earlier.keys.remove(key)
        if resident and not self._closed:  # After `close`, it goes when its loader lets go.
            self._serving[key] = resident
            resident.keys.add(key)
        if not earlier or earlier.keys or earlier.users:
            return []
        self._retire(earlier)
        return [earlier]

    def _retire(self, resident: Resident) -> None:
        del self._residents[resident.lease._copy]
        self._loaded -= resident.size
        self._leaving += resident.size
        self._unloading[resident.lease.name] += 1
        self.changed = True

    def _unload_unhurried(self, residents: list[Resident]) -> None:
        """A server takes its time, which the thread that reports to the sidecar does not have."""
        if residents and self._gauge.is_blind:
            self._background.submit(partial(self._unload, residents))
        else:
            self._unload(residents)

    def _unload(self, residents: list[Resident], thorough: bool = False) -> None:
        if not residents:
            return
        size, growth = sum(r.size for r in residents), sum(r.growth for r in residents)
        try:
            with self._gauge.unloading(size, growth, self.budget.bytes // _UNRETURNED_SHARE):
                lingering = sum(map(self._drop_model, residents))
                for resident in residents:
                    resident.lease.close()
                if thorough and lingering:
                    gc.collect()
        finally:
            with _lock:
                self._leaving -= size
                self._unloading -= Counter(resident.lease.name for resident in residents)
                self._room.notify_all()

    def _drop_model(self, resident: Resident) -> bool:
        """True if something still refers to it, be that only itself."""
        for unload in self._unloaders:
            try:
                unload(resident.model)
            except Exception:  # It is no caller's fault, and the model goes all the same.
                log.exception("the unloader failed on %r", resident.lease.name)
        model, resident.model = resident.model, None
        watched = weakref.ref(model) if type(model).__weakrefoffset__ else None
        del model
        return watched is not None and watched() is not None
