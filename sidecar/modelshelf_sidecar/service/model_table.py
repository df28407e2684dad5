"""The records of all models, with the few indexes that spare a scrape from walking them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..base import logs
from ..cache.index import CachedModel, Index
from ..cache.notes import Pin
from ..catalog.catalog import Catalog
from ..catalog.lookup import Lookup
from ..contract.errors import (
    CacheFull,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
    UpstreamError,
)
from ..contract.names import Version
from ..contract.wire import problem
from ..fetch.progress import Progress
from ..shared.backoff import Clock, Failures
from ..shared.bounded import BoundedDict
from ..sources.base import RootMissing
from ..store.snapshot import Snapshot
from .model_state import Check, ModelState
from .schedule import PollSchedule

MAX_ABSENT_NAMES = 10_000  # whose records are kept although nothing of them is on this machine

_FAILURES_A_MODEL = 100


class ModelTable:
    """Only this class writes the indexes, and the fields of a record that they follow."""

    def __init__(
        self,
        catalog: Catalog,
        index: Index,
        schedule: PollSchedule,
        clock: Clock,
    ) -> None:
        self.pins: dict[str, Pin] = {}
        self.fetching: dict[str, ModelState] = {}
        self.failed: BoundedDict[str, None] = BoundedDict(1000)
        self.behind: set[str] = set()  # The source has something else, which cannot be served.
        self.without_room: set[str] = set()
        self._catalog, self._index, self._schedule, self._clock = catalog, index, schedule, clock
        self._states: dict[str, ModelState] = {}  # the least recently worked on first
        self._linked: list[str] = []  # the names that have led to a snapshot
        self._is_sorted = True
        self._added = 0  # since the oldest were last forgotten

    def get(self, name: str) -> ModelState | None:
        return self._states.get(name)

    def cached(self, name: str) -> CachedModel | None:
        """Also finds the snapshots that another name for the same source has brought."""
        if (state := self._states.get(name)) and state.cached:
            return state.cached
        return self._index.models.get(self._catalog.key_of(name) or "")

    def serving(self, name: str, version: Version) -> Snapshot | None:
        model = self.cached(name)
        return model.serving(version) if model else None

    def linked_names(self) -> list[str]:
        """In order. The list is this table's own, so the caller must not change it."""
        if not self._is_sorted:
            self._linked.sort()
            self._is_sorted = True
        return self._linked

    @contextmanager
    def using(self, name: str) -> Iterator[ModelState]:
        """The name's record, which is made if need be, and is not forgotten during the block."""
        state = self._states.pop(name) if name in self._states else self._new(name)
        self._states[name] = state
        state.users += 1
        try:
            if not state.cached and (model := self.cached(name)):
                self.link(name, model.source)
            yield state
        finally:
            state.users -= 1
            if not (state.is_in_use or state.cached or state.check):  # No source had that name.
                del self._states[name]

    def link(self, name: str, source: str) -> None:
        """The name leads to that source from now on, and is polled."""
        state = self._states[name] = self._states.get(name) or self._new(name)
        earlier = state.cached
        state.cached = self._index.add_name(source, state.name, state.pin is not None)
        if earlier is None:
            self._linked.append(state.name)
            self._is_sorted = False
        elif earlier is not state.cached:
            self._index.remove_name(earlier, state.name)
        self.poll(state)

    def unlink(self, state: ModelState) -> None:
        """The name is about to lead elsewhere, so all that its source has said is void."""
        if state.cached:
            self._index.remove_name(state.cached, state.name)
            self._linked.remove(state.name)
        state.cached = state.check = state.settled = None
        self._drop_from_indexes(state.name)

    def leads_to(self, name: str, source: str) -> bool:
        return self._catalog.leads_to(name, source)

    def poll(self, state: ModelState) -> None:
        """It stays on the schedule for as long as any of its versions is followed."""
        self._schedule.queue_of(state.name).add(state.name, self._clock())

    def set_pin(self, state: ModelState, pin: Pin | None) -> None:
        state.pin = pin
        if pin:
            self.pins[state.name] = pin
        else:
            del self.pins[state.name]
        if state.cached:
            self.link(state.name, state.cached.source)

    @contextmanager
    def showing(self, state: ModelState, fetch: Progress) -> Iterator[None]:
        state.fetches.append(fetch)
        self.fetching[state.name] = state
        try:
            yield
        finally:
            state.fetches.remove(fetch)
            if not state.fetches:
                del self.fetching[state.name]

    def record_check(
        self, state: ModelState, lookup: Lookup | None, error: ModelShelfError | None
    ) -> None:
        """Without a lookup, the versions that were last seen stand."""
        name, earlier = state.name, state.check or Check(0, [])
        versions, held = earlier.versions, earlier.held
        if isinstance(error, ModelNotFound) and not (lookup and lookup.versions):
            versions, held = [], None
            if state.cached and not isinstance(error, RootMissing):
                error = ModelNotFound(f"it is gone from its source, as {error}")
        elif lookup:
            versions, held = lookup.versions, lookup.held
        state.check = Check(time.time(), versions, held, problem(error) if error else None)

        is_served = state.serving(None) is not None
        if error and state.check.error != earlier.error:  # Once, and not at every poll.
            message = f"cannot {'update' if is_served else 'serve'} {name!r}: {error}"
            logs.event("failure", name, message, code=error.code)
        if error:
            self.failed[name] = None
        else:
            self.failed.pop(name, None)
        _set_member(self.without_room, name, isinstance(error, CacheFull | ModelTooLarge))
        if state.changes or not isinstance(error, UpstreamError):  # An outage tells nothing new.
            _set_member(self.behind, name, is_served and error is not None)

    def record_unchanged(self, state: ModelState) -> None:
        state.check = state.check and state.check._replace(at=time.time())

    def _new(self, name: str) -> ModelState:
        self._added += 1
        if self._added > MAX_ABSENT_NAMES // 10:  # Not for each, since that walks all records.
            self._added = 0
            self._forget_oldest_absent()
        return ModelState(name, Failures(_FAILURES_A_MODEL, self._clock))

    def _drop_from_indexes(self, name: str) -> None:
        self.failed.pop(name, None)
        self.behind.discard(name)
        self.without_room.discard(name)
        self._schedule.queue_of(name).remove(name)

    def _forget_oldest_absent(self) -> None:
        if len(self._states) - self._index.models_present <= MAX_ABSENT_NAMES:
            return
        absent = [state for state in self._states.values() if not state.is_in_use]
        for state in (forgotten := absent[:-MAX_ABSENT_NAMES]):
            del self._states[state.name]
            self._drop_from_indexes(state.name)
            if state.cached:
                self._index.remove_name(state.cached, state.name)
        if forgotten:
            self._linked = [name for name in self._linked if name in self._states]


def _set_member(names: set[str], name: str, is_member: bool) -> None:
    (names.add if is_member else names.discard)(name)
