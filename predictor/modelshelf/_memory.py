"""The models that a predictor has loaded: one load for each, and none dropped while in use."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, ModelInUse, ModelNotReady

from ._lease import Lease

Key = tuple[str, int | None]  # a name, and a version or None for the latest


@dataclass(eq=False)
class Resident:
    """A loaded model. It keeps its lease, since its weights may be mapped from the files."""

    model: Any
    lease: Lease
    keys: set[Key] = field(default_factory=set)  # what it answers for
    users: int = 0


class Memory:
    def __init__(
        self, lease: Callable[[str, int | None], Lease], load: Callable[[Lease], Any]
    ) -> None:
        self._lease, self._load = lease, load
        self._residents: dict[tuple[str, str], Resident] = {}  # by name and revision
        self._serving: dict[Key, Resident] = {}
        self._closed = False
        self._reset_threads()
        _memories.add(self)

    def acquire(self, key: Key, timeout: float | None) -> Resident:
        """The model, loaded if need be, and kept until `release`."""
        while True:
            with self._lock:
                self._check_open()
                if resident := self._serving.get(key):
                    resident.users += 1
                    return resident
                loading = self._loading.get(key) or self._start(key)
            try:
                loading.exception(timeout)
            except TimeoutError:
                raise ModelNotReady(
                    f"{key[0]!r} was not ready within {timeout:g} s; the load goes on, so try again"
                ) from None
            loading.result()

    def release(self, resident: Resident) -> None:
        with self._lock:
            resident.users -= 1
            self._drop_if_unused(resident)

    def renew(self, key: Key) -> None:
        """Loads what the sidecar has for the key now. The old model answers until that is done."""
        with self._lock:
            earlier = self._loading.get(key)
        if earlier:
            earlier.exception()  # It may have asked before the change.
        with self._lock:
            loading = self._loading.get(key) or self._start(key)
        loading.result()

    def keys(self, name: str) -> list[Key]:
        with self._lock:
            return [key for key in (*self._serving, *self._loading) if key[0] == name]

    def forget(self, key: Key) -> None:
        with self._lock:
            self._assign(key, None)

    def evict(self, name: str, version: int | str | None) -> None:
        """Drops one version, the latest (None) or "all"; or nothing, if one of them is in use."""
        with self._lock:
            residents = [
                resident
                for resident in self._residents.values()
                if resident.lease.name == name
                and (version in ("all", resident.lease.version) or (name, version) in resident.keys)
            ]
            if any(resident.users for resident in residents):
                raise ModelInUse(f"this predictor is using {name!r}: evict it when that call ends")
            for key in [key for resident in residents for key in resident.keys]:
                self._assign(key, None)

    def loaded(self) -> list[Lease]:
        with self._lock:
            return [resident.lease for resident in self._residents.values()]

    def close(self) -> None:
        """A model that is in use goes when its last call ends."""
        with self._lock:
            self._closed = True
            for key in list(self._serving):
                self._assign(key, None)

    def _start(self, key: Key) -> Future[None]:
        # In a thread of its own, so that it goes on when the caller that began it leaves.
        loading = self._loading[key] = Future()
        threading.Thread(target=self._run, args=(key, loading), daemon=True).start()
        return loading

    def _run(self, key: Key, loading: Future[None]) -> None:
        failure = None
        try:
            self._bring(key)
        except BaseException as error:
            failure = error
        with self._lock:
            del self._loading[key]
        if failure:
            loading.set_exception(failure)
        else:
            loading.set_result(None)

    def _bring(self, key: Key) -> None:
        lease = self._lease(*key)
        identity = lease.name, lease.revision
        with self._lock:
            # "latest" and its number are one model, and must not be loaded side by side.
            turn = self._turns.setdefault(identity, threading.Lock())
        with turn, ExitStack() as unless_kept:
            unless_kept.enter_context(lease)
            with self._lock:
                if resident := self._residents.get(identity):
                    self._assign(key, resident)
                    return
            model = self._load(lease)
            with self._lock:
                self._check_open()
                resident = self._residents[identity] = Resident(model, lease)
                self._assign(key, resident)
            unless_kept.pop_all()

    def _assign(self, key: Key, resident: Resident | None) -> None:
        earlier = self._serving.pop(key, None)
        if earlier:
            earlier.keys.remove(key)
        if resident:
            self._serving[key] = resident
            resident.keys.add(key)
        if earlier:
            self._drop_if_unused(earlier)

    def _drop_if_unused(self, resident: Resident) -> None:
        if not resident.keys and not resident.users:
            del self._residents[resident.lease.name, resident.lease.revision]
            resident.model = None
            resident.lease.close()

    def _check_open(self) -> None:
        if self._closed:
            raise BadRequest("this predictor is closed: make a new one")

    def _reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._loading: dict[Key, Future[None]] = {}
        self._turns: weakref.WeakValueDictionary[tuple[str, str], threading.Lock] = (
            weakref.WeakValueDictionary()
        )


_memories: weakref.WeakSet[Memory] = weakref.WeakSet()


def _after_fork() -> None:
    """The child keeps the loaded models, and none of the threads that were loading more."""
    for memory in _memories:
        memory._reset_threads()


os.register_at_fork(after_in_child=_after_fork)
