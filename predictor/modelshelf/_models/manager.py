"""Brings the right revision for a name into memory: once however many ask, and with a way back."""

import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from modelshelf_sidecar.contract import wire
from modelshelf_sidecar.contract.errors import (
    InvalidModel,
    ModelInUse,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
)
from modelshelf_sidecar.shared.backoff import Failure
from modelshelf_sidecar.shared.bounded import BoundedDict

from .._sidecar.lease import Key, Lease
from .._threads.future import Outcome
from .._threads.pool import Workers
from ..runtimes._interface import PartFailed
from .cache import ROOM_WAIT_SECONDS, Memory, Resident
from .ensembles import FALLBACK_VERSIONS, Leasing
from .loader import Admission

log = logging.getLogger("modelshelf")

MISSES_AT_ONCE = 64  # Most of them wait for the sidecar; Admission caps those that load.


class Setback(NamedTuple):
    """Why a key does not have the revision that it should."""

    revision: str | None  # None if the sidecar gave none
    failure: Failure
    parts: dict[Key, str]  # the revisions of those that were tried with it

    def on_the_wire(self) -> wire.Setback:
        return {"revision": self.revision, "code": self.failure.kind.code}


class Loading:
    def __init__(self, leasing: Leasing, memory: Memory, admission: Admission) -> None:
        self._leasing, self._memory, self._admission = leasing, memory, admission
        self.behind: BoundedDict[Key, Setback] = BoundedDict(1000)
        self._failures: BoundedDict[tuple[str, str], Failure] = BoundedDict(10_000)
        self.after_fork()

    def after_fork(self) -> None:
        self.misses = 0
        self._failed: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._waiters: dict[Key, dict[Outcome[Resident], int]] = {}
        self._renewing: set[Key] = set()
        self._turns: weakref.WeakValueDictionary[Hashable, threading.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._workers = Workers("load", MISSES_AT_ONCE)
        self._admission.after_fork()

    def request(self, key: Key, user: int) -> Outcome[Resident]:
        """The model, acquired for `user`. Cancelling this leaves the load to go on."""
        self._memory.check_open()
        outcome: Outcome[Resident] = Outcome()
        with self._lock:
            self.misses += 1
            if key not in self._waiters:
                self._workers.submit(partial(self._answer_waiters, key))
            self._waiters.setdefault(key, {})[outcome] = user
        outcome.when_done(partial(self._stop_waiting, key, outcome))
        return outcome

    def take_failures(self) -> dict[str, int]:
        with self._lock:
            failed, self._failed = self._failed, Counter()
        return failed

    def take_timings(self) -> list[tuple[float, float]]:
        timings = self._admission.timings
        return [timings.popleft() for _ in range(len(timings))]

    def in_progress(self) -> set[Key]:
        with self._lock:
            return {*self._waiters, *self._renewing}

    def wind_down(self) -> None:
        """Waits for the loads and unloads that are under way, unless one hangs."""
        deadline = time.monotonic() + ROOM_WAIT_SECONDS
        while (self.in_progress() or self._memory.is_unloading) and time.monotonic() < deadline:
            time.sleep(0.01)

    def renew_all(self, name: str) -> None:
        """Loads what the sidecar has for a loaded model now. The old one answers until then."""
        wholes = self._made_of(name)
        for key in self.in_progress().union(key for key, _ in self._memory.serving()):
            if key[0] == name or key in wholes:
                self._renew(key)

    def renew_soon(self, key: Key, revision: str | None) -> None:
        for whole in self._made_of(key[0]):
            self._renew_soon(whole, revision)
        self._renew_soon(key, revision)

    def _made_of(self, name: str) -> list[Key]:
        serving = self._memory.serving()
        return [k for k, r in serving if any(part.name == name for _, part in r.lease._all_parts())]

    def _renew_soon(self, key: Key, revision: str | None) -> None:
        setback = self.behind.get(key)
        tried = (None, setback.revision, *setback.parts.values()) if setback else ()
        if setback and setback.failure.is_fresh and revision in tried:
            return
        with self._lock:
            if key not in self._renewing:
                self._renewing.add(key)
                self._workers.submit(partial(self._renew_quietly, key))

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """Keeps renewals of a loaded model, and the leases that they take, out of the block."""
        with self._lock:
            if any(key[0] == name for key in self._waiters):
                raise ModelInUse(f"this predictor is loading {name!r}: evict it when that is done")
        keys = {key for key, _ in self._memory.serving() if key[0] == name}
        with ExitStack() as turns:
            for key in sorted(keys, key=str):
                turns.enter_context(self._turn(key))
            yield

    def forgive(self, name: str) -> None:
        """Lets the next load of this model be tried at once."""
        for identity in [identity for identity in list(self._failures) if identity[0] == name]:
            self._failures.pop(identity, None)

    def _answer_waiters(self, key: Key) -> None:
        me = threading.get_ident()
        brought: Resident | BaseException
        try:
            with self._turn(key):
                brought = self._memory.acquire(key, me, hit=False) or self._bring_or_fall_back(key)
        except BaseException as error:
            brought = error
        with self._lock:
            waiters = self._waiters.pop(key)
            setback = self.behind.get(key)  # Without a revision, the sidecar has counted it.
            if isinstance(brought, ModelShelfError) and setback and setback.revision:
                self._failed[brought.code] += len(waiters)
        waiting = [outcome for outcome in waiters if outcome.begin()]
        if isinstance(brought, BaseException):
            for outcome in waiting:
                outcome.fail(brought)
            return
        # Each gets its hold before ours ends, so that no other load takes the model from them.
        for outcome in waiting:
            self._memory.share(brought, waiters[outcome])
        self._memory.release(brought, me)
        for outcome in waiting:
            outcome.succeed(brought)

    def _stop_waiting(self, key: Key, outcome: Outcome[Resident]) -> None:
        with self._lock:
            self._waiters.get(key, {}).pop(outcome, None)

    def _renew(self, key: Key) -> None:
        with self._turn(key), suppress(ModelNotFound):
            if self._memory.copy_for(key) and (resident := self._bring(key)):
                self._memory.release(resident, threading.get_ident())

    def _renew_quietly(self, key: Key) -> None:
        try:
            self._renew(key)
        except ModelShelfError as error:
            log.warning("%r stays at the version that is loaded: %s", key[0], error)
        finally:
            with self._lock:
                self._renewing.discard(key)

    def _bring_or_fall_back(self, key: Key) -> Resident:
        name, version = key
        try:
            resident = self._bring(key)
            assert resident  # Nothing else loads a key during its turn.
            return resident
        except (InvalidModel, ModelTooLarge) as error:
            for _ in range(FALLBACK_VERSIONS if self._leasing.failed_parts else 0):
                with suppress(ModelShelfError):
                    resident = self._load(key, self._leasing.lease(key, falls_back=True))
                    log.warning("%r is served with a lower version of a step: %s", name, error)
                    return resident
            for lower in self._leasing.versions_below_latest(name) if version is None else ():
                with suppress(ModelShelfError):
                    resident = self._load(key, self._leasing.lease((name, lower)))
                    log.warning("%r is served by version %d: %s", name, lower, error)
                    return resident
            raise

    def _bring(self, key: Key) -> Resident | None:
        """None if the revision that the sidecar gives answers for the key already."""
        revision, parts, resident = None, {}, None
        try:
            lease = self._leasing.lease(key)
            revision, parts = lease.revision, {k: part.revision for k, part in lease._all_parts()}
            if lease._copy != self._memory.copy_for(key):
                resident = self._load(key, lease)
        except ModelNotFound:
            self.behind.pop(key, None)
            self._memory.forget(key)
            raise
        except ModelShelfError as error:
            earlier = self.behind.get(key)
            is_same = earlier and (earlier.revision, earlier.parts) == (revision, parts)
            same = earlier.failure if earlier and is_same else None
            if not (same and same.is_fresh):
                self.behind[key] = Setback(revision, Failure.of(error, same), parts)
            self._memory.changed = True
            raise
        self.behind.pop(key, None)
        return resident

    def _load(self, key: Key, lease: Lease) -> Resident:
        """Takes the lease over."""
        identity, me = lease._identity, threading.get_ident()
        # "latest" and its number are one model, and must not be loaded side by side.
        with self._turn(identity), ExitStack() as unless_loaded:
            unless_loaded.callback(lease.close)
            if resident := self._memory.reuse(key, lease, me):
                return resident
            if (earlier := self._failures.get(identity)) and earlier.is_fresh:
                raise earlier.error()
            old = self._memory.acquire(key, me, hit=False)
            try:
                resident = self._admission.load(key, lease, me, beside=old)
            except (InvalidModel, ModelTooLarge) as error:
                self._failures[identity] = Failure.of(error, earlier)
                if isinstance(error.__cause__, PartFailed):
                    self._leasing.failed_parts[error.__cause__.identity] = None
                raise
            finally:
                if old:
                    self._memory.release(old, me)
            self._failures.pop(identity, None)
            unless_loaded.pop_all()
            return resident

    def _turn(self, subject: Hashable) -> threading.Lock:
        with self._lock:
            return self._turns.setdefault(subject, threading.Lock())
