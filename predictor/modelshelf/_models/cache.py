"""The loaded models, in an LRU under a budget of bytes. A model in use is never unloaded.

Decisions are made under one short lock. Unloading happens outside it, and a model's bytes count
until that is done.
"""

import gc
import logging
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, ModelInUse

from .._sidecar.lease_tree import CopyId, Key, LeaseTree
from .._threads.fork import after_fork, lock_held_across_forks
from .._threads.pool import ThreadPool
from ..runtimes._base import Description
from .budget import Budget
from .meter import MemoryMeter

log = logging.getLogger("modelshelf")

# Each use of a model is noted with its thread's id, so that a forked child can tell which uses it
# has inherited. This stands for the id in uses that belong to no thread.
ON_EVENT_LOOP = 0

_REMOTE_UNLOADS_AT_ONCE = 16
_UNRETURNED_SHARE = 32  # Garbage is collected once 1/32 of the budget has not come back.

_lock = lock_held_across_forks()  # one for all the caches of the process


@dataclass(eq=False, slots=True)
class LoadedModel:
    """It keeps its files leased, since its weights may be mapped from them."""

    model: Any  # as the user's code sees it
    runner: Any  # the RuntimeModel that calls it
    usual_call: Any  # the same as a function of the input alone
    files: LeaseTree
    description: Description
    size: int = 0  # what it counts for in the budget
    growth: int = 0  # by how much the process grew while it loaded
    keys: set[Key] = field(default_factory=set)  # those that it serves
    users: list[int] = field(default_factory=list)
    hits: int = 0


@dataclass(eq=False, slots=True)
class Reservation:
    """Room that is set aside for a model while it loads. Only the cache changes it."""

    bytes: int = 0
    is_open: bool = False  # It has been granted, and no model has filled it yet.


class MemoryCache:
    def __init__(
        self, budget: Budget, meter: MemoryMeter, unloaders: list[Callable[[Any], object]]
    ) -> None:
        self.budget = budget
        self.changes = 0  # rises whenever a key gets or loses its model
        self.largest = 0  # the size of the largest model that it has ever had
        self._meter, self._unloaders = meter, unloaders
        self._models: OrderedDict[CopyId, LoadedModel] = OrderedDict()  # least recently used first
        self._serving: dict[Key, LoadedModel] = {}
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
        self._loaded: int = sum(loaded.size for loaded in self._models.values())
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

    def serves(self, key: Key) -> bool:
        return key in self._serving

    def serving(self) -> list[tuple[Key, LoadedModel]]:
        """The least recently used first."""
        with _lock:
            return [(key, loaded) for loaded in self._models.values() for key in loaded.keys]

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
            if not loaded.keys:  # It was replaced during this call.
                self._retire(loaded)
                cleanup = partial(self._unload, [loaded])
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
            if not (loaded := self._models.get(files.copy_id)):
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
                self._evict(victims)
            self._unload(victims)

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
            self._models[loaded.files.copy_id] = loaded
            loaded.users.append(user)
            leaving = self._assign(key, loaded)
            self._room.notify_all()
        self._unload(leaving)
        self.trim()  # It may have turned out larger than was expected.

    def discard(self, loaded: LoadedModel) -> None:
        """Unloads a model that was never admitted. Its files stay leased."""
        with self._meter.unloading(loaded.size, loaded.growth, tolerance=0):
            self._drop_model(loaded)

    # Removing models

    def trim(self) -> None:
        """Unloads idle models until the cache is within its budget."""
        with _lock:
            leaving = self._evict(self._victims(self._loaded + self._reserved - self.budget.bytes))
        self._unload_without_blocking_on_a_server(leaving)

    def evict_if_idle(self, path: str) -> None:
        """Unloads the models that use the files at this path, so that the disk can evict them."""
        with _lock:
            idle = (loaded for loaded in self._models.values() if not loaded.users)
            leaving = self._evict([loaded for loaded in idle if loaded.files.has_path(path)])
        self._unload_without_blocking_on_a_server(leaving)

    def forget(self, key: Key) -> None:
        """Stops serving the key. Its model goes once nothing else needs it."""
        with _lock:
            leaving = self._assign(key, None)
        self._unload(leaving)

    def evict(self, name: str, version: int | str | None, seconds: float) -> None:
        """Unloads one version, the latest (None) or "all"; or nothing, if one of them is in use."""
        with _lock:
            chosen = [
                loaded
                for loaded in self._models.values()
                if loaded.files.name == name
                and (version in ("all", loaded.files.version) or (name, version) in loaded.keys)
            ]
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
        return victims if sum(victim.size for victim in victims) >= short else []

    def _victims(self, short: int) -> list[LoadedModel]:
        """The least recently used idle models that free `short` bytes, or all the idle ones."""
        victims = []
        for loaded in self._models.values():
            if short <= 0:
                break
            if not loaded.users:
                victims.append(loaded)
                short -= loaded.size
        return victims

    def _evict(self, idle: list[LoadedModel]) -> list[LoadedModel]:
        for loaded in idle:
            while loaded.keys:
                del self._serving[loaded.keys.pop()]
            self._retire(loaded)
        self.evictions += len(idle)
        return idle

    def _assign(self, key: Key, loaded: LoadedModel | None) -> list[LoadedModel]:
        """Returns the model that served the key before, if it is now to be unloaded."""
        self.changes += 1
        if earlier := self._serving.pop(key, None):
            earlier.keys.remove(key)
        if loaded and not self._is_closed:  # After `close`, it goes as soon as it is released.
            self._serving[key] = loaded
            loaded.keys.add(key)
        if not earlier or earlier.keys or earlier.users:
            return []
        self._retire(earlier)
        return [earlier]

    def _retire(self, loaded: LoadedModel) -> None:
        del self._models[loaded.files.copy_id]
        self._loaded -= loaded.size
        self._leaving += loaded.size
        self._unloading[loaded.files.name] += 1
        self.changes += 1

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
        size, growth = sum(m.size for m in models), sum(m.growth for m in models)
        try:
            with self._meter.unloading(size, growth, self.budget.bytes // _UNRETURNED_SHARE):
                lingering = sum(map(self._drop_model, models))
                for loaded in models:
                    loaded.files.close()
                if collect_garbage and lingering:
                    gc.collect()
        finally:
            with _lock:
                self._leaving -= size
                self._unloading -= Counter(loaded.files.name for loaded in models)
                self._room.notify_all()

    def _drop_model(self, loaded: LoadedModel) -> bool:
        """Returns True if something still refers to the model, even if only the model itself."""
        for unload in self._unloaders:
            try:
                unload(loaded.model)
            except (Exception, SystemExit):  # No caller is to blame, and the model goes anyway.
                log.exception("the unloader failed on %r", loaded.files.name)
        model = loaded.model
        loaded.model = loaded.runner = loaded.usual_call = None
        watched = weakref.ref(model) if type(model).__weakrefoffset__ else None
        del model
        return watched is not None and watched() is not None
