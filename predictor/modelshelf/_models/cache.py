"""The loaded models, in an LRU under a budget of bytes. A model in use is never unloaded.

Decisions are made under one short lock. Unloading happens outside it, and a model's bytes count
until that is done.
"""

import gc
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from modelshelf_sidecar.contract.errors import BadRequest, ModelInUse
from modelshelf_sidecar.contract.names import EVERY_VERSION, Version
from modelshelf_sidecar.shared.bounded import BoundedDict
from modelshelf_sidecar.shared.order import move_after

from .._sidecar.lease_tree import CopyId, Key, LeaseTree, RevisionId
from .._threads.fork import after_fork, lock_held_across_forks
from .._threads.pool import ThreadPool
from .budget import Budget
from .loaded import LoadedModel, Unloader
from .meter import MemoryMeter

# Each use of a model is noted with its thread's id, so that a forked child can tell which uses it
# has inherited. This stands for the id in uses that belong to no thread.
ON_EVENT_LOOP = 0

_REMOTE_UNLOADS_AT_ONCE = 16
_REMEMBERED_EVICTIONS = 10_000
_UNRETURNED_SHARE = 32  # Garbage is collected once 1/32 of the budget has not come back.

_lock = lock_held_across_forks()  # one for all the caches of the process


@dataclass(eq=False, slots=True)
class Reservation:
    """Room that is set aside for a model while it loads. Only the cache changes it."""

    bytes: int = 0
    is_open: bool = False  # It has been granted, and no model has filled it yet.


class MemoryCache:
    def __init__(self, budget: Budget, meter: MemoryMeter, unloaders: list[Unloader]) -> None:
        self.budget = budget
        self.changes = 0  # rises whenever a key gets or loses its model
        self.largest = 0  # the size of the largest model that it has ever had
        self._meter, self._unloaders = meter, unloaders
        self._models: OrderedDict[CopyId, LoadedModel] = OrderedDict()  # least recently used first
        self._newest: dict[CopyId, LoadedModel] = {}  # by its own files, whatever it needs
        self._serving: dict[Key, LoadedModel] = {}
        self._unused: dict[CopyId, tuple[int, float]] = {}  # each one's hits, and since when
        self._is_closed = False
        self._background = ThreadPool("unload", _REMOTE_UNLOADS_AT_ONCE if meter.is_remote else 1)
        self._reset()
        after_fork(self, MemoryCache._reset)

    def _reset(self) -> None:
        """A forked child keeps the models, and the calls of the one thread that it has."""
        for loaded in self._models.values():
            loaded.users[:] = [user for user in loaded.users if user == threading.get_ident()]
            loaded.hits = 0
        self.hits = self.evictions = 0
        self.reloads = 0  # the loads that a larger budget would have spared
        self._made_room: BoundedDict[RevisionId, bool] = BoundedDict(_REMEMBERED_EVICTIONS)
        self._loaded: int = sum(loaded.bytes for loaded in self._models.values())
        self._reserved: int = 0
        self._leaving: int = 0  # the bytes of the models that are being unloaded
        self._unloading: Counter[str] = Counter()  # their names
        self._room: threading.Condition = threading.Condition(_lock)
        self._waiting_for_room = 0

    @property
    def used(self) -> int:
        return self._loaded + self._reserved + self._leaving

    @property
    def free(self) -> int:
        return self.budget.bytes - self.used

    @property
    def count(self) -> int:
        return len(self._models)

    @property
    def is_short_of_room(self) -> bool:
        """Whether a load is waiting for room."""
        return bool(self._waiting_for_room)

    def serves(self, key: Key) -> bool:
        return key in self._serving

    def serving(self) -> list[tuple[Key, LoadedModel]]:
        """The least recently used first."""
        with _lock:
            return [(key, loaded) for loaded in self._models.values() for key in loaded.keys]

    def behind_what_they_need(self) -> list[Key]:
        """The keys whose models need one that another has since replaced."""
        with _lock:
            return [key for key, loaded in self._serving.items() if self._is_behind(loaded)]

    # Using a model

    def acquire(self, key: Key, user: int, is_hit: bool = True) -> LoadedModel | None:
        """The key's model if it is loaded. It then stays loaded until `release`."""
        with _lock:
            if loaded := self._serving.get(key):
                loaded.users.append(user)
                if is_hit:
                    loaded.hits += 1
                    self.hits += 1
                    self._models.move_to_end(loaded.files.copy_id)
            return loaded

    def share(self, loaded: LoadedModel, user: int) -> None:
        """Adds a user to a model that the caller has acquired."""
        with _lock:
            loaded.users.append(user)

    def release(self, loaded: LoadedModel, user: int) -> None:
        with _lock:
            loaded.users.remove(user)
            if loaded.users:
                return
            if self._waiting_for_room:
                self._room.notify_all()
            if not (loaded.keys or loaded.dependents):  # It was replaced during this call.
                cleanup = partial(self._unload, self._retire(loaded))
            elif self._loaded > self.budget.bytes:  # Models in use kept the cache over its budget.
                cleanup = partial(self.trim)
            else:
                return
        if user == ON_EVENT_LOOP or self._meter.is_remote:  # A server can be slow to unload.
            self._background.start(cleanup)
        else:
            cleanup()

    @contextmanager
    def holding(self, key: Key) -> Iterator[LoadedModel | None]:
        """Keeps the key's model loaded for the block, if it has one. This is not a hit."""
        loaded = self.acquire(key, me := threading.get_ident(), is_hit=False)
        try:
            yield loaded
        finally:
            if loaded:
                self.release(loaded, me)

    # Adding a model

    def reuse(self, key: Key, files: LeaseTree, user: int) -> LoadedModel | None:
        """If these files are loaded already, lets that model serve the key, and acquires it."""
        with _lock:
            if not (loaded := self._newest.get(files.own_copy_id)) or self._is_behind(loaded):
                return None
            loaded.users.append(user)
            leaving = self._assign(key, loaded)
        self._unload(leaving)
        return loaded

    def reserve(self, reservation: Reservation, size: int, overdraft: int) -> bool:
        """Unloads idle models until `size` fits. Returns False if that would take a wait.

        `overdraft` is how much of the room that other loads have reserved counts as free.
        """
        while True:
            with _lock:
                self.check_open()
                if self._fits(size, overdraft):
                    self._reserved += size
                    reservation.bytes, reservation.is_open = size, True
                    return True
                if not (victims := self._victims_to_fit(size, overdraft)):
                    return False
                leaving = self._evict_for_room(victims)
            self._unload(leaving)

    def wait_for_room(self, size: int, overdraft: int, seconds: float) -> bool:
        """Returns whether `reserve` is worth another try."""

        def may_fit() -> bool:
            fits = self._fits(size, overdraft) or self._victims_to_fit(size, overdraft)
            return bool(fits or self._is_closed)

        with _lock:
            self._waiting_for_room += 1
            try:
                return self._room.wait_for(may_fit, seconds)
            finally:
                self._waiting_for_room -= 1

    def resize(self, reservation: Reservation, size: int) -> None:
        """Follows a load that takes more than was expected. A size of 0 gives the room back."""
        with _lock:
            if reservation.is_open:
                self._reserved += size - reservation.bytes
                reservation.bytes = size
                self._room.notify_all()

    def admit(self, key: Key, loaded: LoadedModel, reservation: Reservation, user: int) -> None:
        """Puts a new model into its reserved room, lets it serve the key, and acquires it."""
        with _lock:
            self._reserved -= reservation.bytes
            reservation.bytes, reservation.is_open = 0, False
            self._loaded += loaded.size
            self.largest = max(self.largest, loaded.size)
            self._hold_needs(key, loaded)
            self._models[loaded.files.copy_id] = self._newest[loaded.files.own_copy_id] = loaded
            self.reloads += self._made_room.pop(loaded.files.revision_id, False)
            if old := self._serving.get(key):
                move_after(self._models, loaded.files.copy_id, old.files.copy_id)
            loaded.users.append(user)
            leaving = self._assign(key, loaded)
            self._room.notify_all()
        self._unload(leaving)
        self.trim()  # It may have turned out larger than was expected.

    def discard(self, loaded: LoadedModel) -> None:
        """Unloads a model that was never admitted. Its files stay leased."""
        with self._meter.unloading(loaded.size, loaded.growth, tolerance=0):
            loaded.unload(self._unloaders)

    # A model that grows

    def has_room(self, size: int, by_evicting: bool) -> bool:
        with _lock:
            return size <= self.free or (by_evicting and bool(self._victims_to_fit(size, 0)))

    def set_extra(self, files: LeaseTree, extra: int) -> bool:
        """Counts what a model has taken since its load. Returns False if it is not here."""
        with _lock:
            if not (loaded := self._models.get(files.copy_id)) or loaded.files is not files:
                return False
            self._loaded += extra - loaded.extra
            loaded.extra = extra
            self.changes += 1
            self._room.notify_all()
        self.trim()
        return True

    # Removing models

    def trim(self) -> None:
        """Unloads idle models until the cache is within its budget."""
        with _lock:
            short = self._loaded + self._reserved - self.budget.bytes
            leaving = self._evict_for_room(self._victims(short))
        self._unload_without_blocking_on_a_server(leaving)

    def evict_unused(self, seconds: float, now: float) -> None:
        """Unloads the models that no call has used for that long. Hits need not read a clock."""
        with _lock:
            earlier, self._unused, due = self._unused, {}, []
            for copy, loaded in self._models.items():
                hits, since = earlier.get(copy, (None, now))
                since = since if hits == loaded.hits else now
                if loaded.is_idle:
                    self._unused[copy] = loaded.hits, since
                    due += [loaded] if now - since >= seconds else []
            for loaded in due:
                del self._unused[loaded.files.copy_id]
            leaving = self._evict(due)
        if leaving:
            self._background.start(partial(self._unload, leaving, collect_garbage=True))

    def evict_if_idle(self, path: str) -> None:
        """Unloads the models that use the files at this path, so that the disk can evict them."""
        with _lock:
            having = [loaded for loaded in self._models.values() if loaded.files.has_path(path)]
            families = (self._with_dependents([loaded]) for loaded in having)
            idle = (family for family in families if not any(each.users for each in family))
            leaving = self._evict(list(dict.fromkeys(each for family in idle for each in family)))
        self._unload_without_blocking_on_a_server(leaving)

    def forget(self, key: Key) -> None:
        """Stops serving the key. Its model goes once nothing else needs it."""
        with _lock:
            leaving = self._assign(key, None)
        self._unload(leaving)

    def forget_files(self, files: LeaseTree) -> None:
        """The same for each key that these files serve. It does not block."""
        with _lock:
            loaded = self._models.get(files.copy_id)
            keys = list(loaded.keys) if loaded and loaded.files is files else []
            leaving = [gone for key in keys for gone in self._assign(key, None)]
        self._unload_without_blocking_on_a_server(leaving)

    def evict(self, name: str, version: Version, seconds: float) -> None:
        """Unloads that version, or all, with their dependents. If one is in use, none goes."""
        with _lock:
            chosen = [
                loaded
                for loaded in self._models.values()
                if loaded.files.name == name
                and (
                    version in (EVERY_VERSION, loaded.files.version)
                    or (name, version) in loaded.keys
                )
            ]
            chosen = self._with_dependents(chosen)
            if any(loaded.users for loaded in chosen):
                raise ModelInUse(f"this predictor is using {name!r}: evict it when that call ends")
            leaving = self._evict(chosen)
        self._unload(leaving, collect_garbage=True)
        with _lock:  # Another thread may be unloading it, and its lease ends only then.
            self._room.wait_for(lambda: not self._unloading[name], seconds)

    def wait_for_unloads(self, seconds: float) -> None:
        with _lock:
            self._room.wait_for(lambda: not self._unloading, seconds)

    def check_open(self) -> None:
        if self._is_closed:
            raise BadRequest("this predictor is closed: make a new one")

    def close(self) -> None:
        """A model that is in use goes when its last call ends."""
        with _lock:
            self._is_closed = True
            leaving = [loaded for key in list(self._serving) for loaded in self._assign(key, None)]
            self._room.notify_all()
        self._unload(leaving, collect_garbage=True)
        self.budget.close()

    # Decisions. The caller of each holds the lock.

    def _fits(self, size: int, overdraft: int) -> bool:
        # The budget can have shrunk since the size was estimated.
        return min(size, self.budget.bytes) <= self.free + overdraft

    def _victims_to_fit(self, size: int, overdraft: int) -> list[LoadedModel]:
        """Empty unless they free enough: no model goes for one that cannot fit."""
        short = min(size, self.budget.bytes) - (self.free + overdraft + self._leaving)
        victims = self._victims(short)
        return victims if sum(victim.bytes for victim in victims) >= short else []

    def _victims(self, short: int) -> list[LoadedModel]:
        """The least recently used idle models that free `short` bytes, or all the idle ones.

        One that others need comes after them, and only if their going is not enough.
        """
        victims: list[LoadedModel] = []
        freed: Counter[LoadedModel] = Counter()
        unneeded: list[LoadedModel] = []
        for loaded in chain((m for m in self._models.values() if m.is_idle), unneeded):
            if short <= 0:
                break
            victims.append(loaded)
            short -= loaded.bytes
            for needed in loaded.needs.values():
                freed[needed] += 1
                if freed[needed] == needed.dependents and not needed.users:
                    unneeded.append(needed)
        return victims

    def _with_dependents(self, models: list[LoadedModel]) -> list[LoadedModel]:
        """Each comes before those that it needs."""
        if not any(loaded.dependents for loaded in models):
            return models
        needing = [m for m in self._models.values() if any(n in models for n in m.needs.values())]
        return list(dict.fromkeys([*self._with_dependents(needing), *models]))

    def _hold_needs(self, key: Key, loaded: LoadedModel) -> None:
        """Keeps the models that it needs loaded.

        It leaves out those that have been unloaded since. It also leaves out the model that it
        replaces and those that need that one, or it would be out of date as soon as it serves.
        """
        loaded.needs = {
            its_key: needed
            for its_key, needed in loaded.needs.items()
            if self._models.get(needed.files.copy_id) is needed
            if its_key != key and not needed.has_need_of(key)
        }
        for needed in loaded.needs.values():
            needed.dependents += 1
        if loaded.needs:  # On other revisions of those, it is another model.
            loaded.files.copy_id += (id(loaded),)

    def _is_behind(self, loaded: LoadedModel) -> bool:
        return any(self._serving.get(key) is not needed for key, needed in loaded.needs.items())

    def _evict_for_room(self, idle: list[LoadedModel]) -> list[LoadedModel]:
        self._made_room.update((loaded.files.revision_id, True) for loaded in idle)
        return self._evict(idle)

    def _evict(self, idle: list[LoadedModel]) -> list[LoadedModel]:
        leaving: list[LoadedModel] = []
        for loaded in idle:
            while loaded.keys:
                del self._serving[loaded.keys.pop()]
            if loaded.files.copy_id in self._models:  # Else it has left with its last dependent.
                leaving += self._retire(loaded)
        self.evictions += len(idle)
        return leaving

    def _assign(self, key: Key, loaded: LoadedModel | None) -> list[LoadedModel]:
        """Returns the model that served the key before, if it is now to be unloaded."""
        self.changes += 1
        if earlier := self._serving.pop(key, None):
            earlier.keys.remove(key)
        if loaded and not self._is_closed:  # After `close`, it goes as soon as it is released.
            self._serving[key] = loaded
            loaded.keys.add(key)
        return self._retire(earlier) if earlier and not earlier.keys and earlier.is_idle else []

    def _retire(self, loaded: LoadedModel) -> list[LoadedModel]:
        """Returns it, and after it the replaced models that only it still needed."""
        del self._models[loaded.files.copy_id]
        if self._newest.get(loaded.files.own_copy_id) is loaded:
            del self._newest[loaded.files.own_copy_id]
        self._loaded -= loaded.bytes
        self._leaving += loaded.bytes
        self._unloading[loaded.files.name] += 1
        self.changes += 1
        leaving = [loaded]
        for needed in loaded.needs.values():
            needed.dependents -= 1
            if needed.is_idle and not needed.keys:
                leaving += self._retire(needed)
        return leaving

    # Unloading, outside the lock

    def _unload_without_blocking_on_a_server(self, models: list[LoadedModel]) -> None:
        """The reporter's thread calls this, and it must not wait for a model server."""
        if models and self._meter.is_remote:
            self._background.start(partial(self._unload, models))
        else:
            self._unload(models)

    def _unload(self, models: list[LoadedModel], collect_garbage: bool = False) -> None:
        if not models:
            return
        size, growth = sum(m.bytes for m in models), sum(m.growth for m in models)
        try:
            with self._meter.unloading(size, growth, self.budget.bytes // _UNRETURNED_SHARE):
                lingering = sum(loaded.unload(self._unloaders) for loaded in models)
                for loaded in models:
                    loaded.files.close()
                if collect_garbage and lingering:
                    gc.collect()
        finally:
            with _lock:
                self._leaving -= size
                self._unloading -= Counter(loaded.files.name for loaded in models)
                self._room.notify_all()
