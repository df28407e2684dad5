"""Polls all of a repository's models with one listing, where that takes fewer requests.

A sweep only ever stands in for polls. A model that it fails to see keeps its place on the schedule,
and gets a poll of its own, so no sweep can make a model look deleted.
"""

from collections.abc import Callable

from ...base.counters import Counters
from ...base.logs import caused_by, log
from ...base.tasks import for_each, in_steps
from ...catalog.catalog import Catalog
from ...catalog.sweep import Swept
from ...contract.errors import ModelShelfError
from ...shared.backoff import Clock
from ...sources.tally import tallied
from ..model_state import ModelState
from ..model_table import ModelTable
from ..schedule import SOONEST, PollQueue
from .updater import Updater

MIN_MODELS = 10  # Fewer are cheap to poll, and a page of a thousand keys is slower than a poll.
MAX_REQUESTS = 200
_TOO_LARGE_INTERVALS = 100  # before a repository that was too large is tried again
_BETWEEN_HITS = 200  # models that are gone through at a time
_AT_ONCE = 8


class Sweeper:
    def __init__(
        self,
        catalog: Catalog,
        table: ModelTable,
        updater: Updater,
        interval: float,
        counters: Counters,
        clock: Clock,
    ) -> None:
        self._catalog, self._table, self._updater = catalog, table, updater
        self._interval, self._counters, self._clock = interval, counters, clock
        self._not_before = 0.0
        self._too_large = 0, 0.0  # for how many models, and until when
        self._is_sweeping = False

    async def sweep_if_cheaper(self, queue: PollQueue, is_polled: Callable[[str], bool]) -> int:
        """Returns how many requests it has made."""
        repository = self._catalog.repository
        if not repository or repository.host != queue.host or self._clock() < self._not_before:
            return 0
        self._not_before = self._clock() + SOONEST * self._interval
        names = {n async for n in in_steps(queue.names(), _BETWEEN_HITS) if self._is_swept(n)}
        too_few, until = self._too_large
        if len(names) < MIN_MODELS or (len(names) < 2 * too_few and self._clock() < until):
            return 0
        asked_at = self._clock()
        with tallied() as tally:
            found = await self._list(names)
        listed_at = self._clock()
        self._not_before = listed_at + SOONEST * self._interval
        changed = []
        async for name in in_steps(found, _BETWEEN_HITS):
            if not self._is_swept(name) or name not in queue or is_polled(name):
                continue
            state = self._table.get(name)
            assert state
            # An upload counts as finished only when it has stood still for about an interval.
            if state.changes and asked_at < queue.last_check(name) + SOONEST * self._interval:
                continue
            queue.record_sweep(name, listed_at)
            self._counters.polls += 1
            if _is_as_settled(state, found[name]):
                self._table.record_unchanged(state)
            else:
                changed.append(name)
        await for_each(changed, lambda name: self._poll(name, found[name], asked_at), _AT_ONCE)
        return max(tally.listings, 1)

    def _is_swept(self, name: str) -> bool:
        state = self._table.get(name)
        return bool(state and name not in self._catalog.named and state.followed())

    async def _list(self, names: set[str]) -> dict[str, Swept]:
        try:
            found = await self._catalog.sweep(names, min(len(names) // 2, MAX_REQUESTS))
        except ModelShelfError as error:
            self._log_change(False, f"it cannot be listed whole: {error}")
            return {}
        if found is None:
            self._too_large = len(names), self._clock() + _TOO_LARGE_INTERVALS * self._interval
        self._log_change(found is not None, "that is cheaper now")
        return found or {}

    async def _poll(self, name: str, swept: Swept, asked_at: float) -> None:
        with caused_by("a poll"), self._table.using(name) as state:
            before = _fingerprint(state, swept)
            is_by_sweep = await self._updater.poll(state, self._interval, swept, asked_at)
            state.settled = before if is_by_sweep and _is_quiet(state) else None

    def _log_change(self, is_sweeping: bool, why: str) -> None:
        if is_sweeping != self._is_sweeping:
            how = "with one listing" if is_sweeping else "one by one"
            log.info("polling the repository's models %s, as %s", how, why)
        self._is_sweeping = is_sweeping


def _is_as_settled(state: ModelState, swept: Swept) -> bool:
    """Whether a poll would find just what the last one did, which was nothing to do."""
    return not state.users and _is_quiet(state) and state.settled == _fingerprint(state, swept)


def _is_quiet(state: ModelState) -> bool:
    return bool(state.check and not state.check.error and not state.changes)


def _fingerprint(state: ModelState, swept: Swept) -> int:
    served = ((version, s and s.id) for version, s in state.followed().items())
    return hash((swept.fingerprint, frozenset(served)))
