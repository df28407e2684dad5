"""Carries out the policy: at once for a refresh, and in the background for a poll."""

import asyncio
from contextlib import nullcontext
from functools import partial

from ...base import logs
from ...base.counters import Counters
from ...base.tasks import SingleFlight, for_each
from ...cache.index import Index
from ...catalog.lookup import Lookup, Refusal
from ...catalog.revision import Revision
from ...catalog.sweep import Swept
from ...contract.errors import (
    CacheFull,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
)
from ...contract.names import Version
from ...contract.wire import Refreshed
from ...fetch.fetcher import LARGE_FETCHES_AT_ONCE, SMALL_MODEL_BYTES
from ...shared.backoff import Clock
from ...store.snapshot import holding
from ..lookups import Lookups
from ..model_state import ModelState
from ..model_table import ModelTable
from ..models import Models
from . import policy
from .policy import Action, Step


class Updater:
    def __init__(
        self,
        models: Models,
        lookups: Lookups,
        table: ModelTable,
        index: Index,
        counters: Counters,
        clock: Clock,
    ) -> None:
        self._models, self._lookups, self._table, self._index = models, lookups, table, index
        self._counters, self._clock = counters, clock
        self._updates: SingleFlight[tuple[str, Version, str], None] = SingleFlight("an update")
        self._slots = asyncio.Semaphore(LARGE_FETCHES_AT_ONCE // 2)  # Misses have the rest.

    async def refresh(self, name: str) -> Refreshed:
        """It joins no lookup that is under way, since that may be from before the change."""
        with logs.caused_by("a refresh"), self._table.using(name) as state:
            before = state.serving(None)
            self._lookups.start_afresh(state)
            try:
                latest = await self._models.resolve(name, None, is_refresh=True)
            except (ModelNotFound, InvalidModel) as error:
                await self._refresh_others(state)
                labelled = next(iter(state.cached.labels.values()), None) if state.cached else None
                if before or not labelled or isinstance(error, InvalidModel):
                    raise
                before = latest = labelled  # It has no latest, and is asked for by label.
            else:
                with holding(latest):
                    await self._refresh_others(state, besides=latest.version)
            if not (changed := before is None or before.revision != latest.revision):
                message = f"{name!r} is still at version {latest.version}, after a refresh"
                logs.event("refresh", name, message, version=latest.version, reason="a refresh")
        answer: Refreshed = {
            "changed": changed,
            "version": latest.version,
            "revision": latest.revision,
        }
        if state.check and (held := state.check.held):
            answer["held_below"], answer["held_by"] = held
        if labels := state.labels():
            answer["labels"] = labels
        return answer

    async def poll(
        self, state: ModelState, interval: float, swept: Swept | None = None, swept_at: float = 0
    ) -> bool:
        """Returns after the listing, and says whether the sweep's was enough.

        What is to be fetched is fetched in the background.
        """
        asked_at, before = swept_at if swept else self._clock(), state.changes
        versions = policy.versions_to_look_up(state.followed(), before)
        try:
            grace = policy.POLLS_WITHOUT_FLAWED * interval
            lookup = await self._lookups.look_up(state, versions, grace=grace, swept=swept)
        except ModelShelfError as error:
            self._counters.poll_failures += 1
            self._lookups.record_failure(state, None, None, error)
            return False
        serving = _followed(state, lookup)
        if swept and swept.may_be_cut and policy.changes(serving, before, lookup.outcomes):
            return await self.poll(state, interval)
        steps = policy.after_poll(serving, before, lookup.outcomes)
        state.changes = policy.changes(serving, before, lookup.outcomes)
        for step in steps:
            if step.action is Action.KEEP and state.cached:
                # So a fetch that began before a rollback is not swapped in after it.
                state.cached.record_if_newer(step.version, asked_at)
            elif step.action is Action.WITHDRAW:
                await self._apply(state, step, asked_at)
            elif step.action is Action.ADOPT:
                self._adopt_in_background(state, step, lookup, asked_at)
        self._lookups.record_answer(state, lookup, _first_error(state, steps, lookup))
        return swept is not None

    async def stop(self) -> None:
        await self._updates.cancel()

    async def _refresh_others(self, state: ModelState, besides: int | None = None) -> None:
        """The labels, and the versions that are followed by number."""
        if not (followed := state.followed()).keys() - {None, besides}:
            return
        asked_at = self._clock()
        lookup = await self._lookups.look_up(state, followed)
        unmoved: list[ModelShelfError] = [
            outcome.error
            for version, outcome in lookup.outcomes.items()
            if isinstance(version, str) and isinstance(outcome, Refusal) and not outcome.is_deletion
        ]

        async def apply(step: Step) -> None:
            if step.version not in (None, besides):
                try:
                    await self._apply(state, step, asked_at)
                except (InvalidModel, CacheFull, ModelTooLarge) as error:  # The old one serves on.
                    if isinstance(step.version, str):
                        unmoved.append(error)

        steps = policy.after_refresh(_followed(state, lookup), lookup.outcomes)
        await for_each(steps, apply, at_once=8)
        if unmoved:  # Like the latest, a label that cannot follow its source fails the refresh.
            self._lookups.record_answer(state, lookup, unmoved[0])
            raise unmoved[0]

    def _adopt_in_background(
        self, state: ModelState, step: Step, lookup: Lookup, asked_at: float
    ) -> None:
        revision = step.outcome
        assert isinstance(revision, Revision)
        change = state.changes[step.version]
        if not any(map(state.failures.backing_off, (revision.digest, change.failed_digest))):
            adopt = partial(self._adopt, state.name, step, lookup, asked_at)
            self._updates.start((state.name, step.version, change.fingerprint), adopt)

    async def _adopt(self, name: str, step: Step, lookup: Lookup, asked_at: float) -> None:
        revision = step.outcome
        assert isinstance(revision, Revision)
        is_large = self._index.needs_download(revision) and revision.size > SMALL_MODEL_BYTES
        with self._table.using(name) as state:
            try:
                async with self._slots if is_large else nullcontext():
                    await self._apply(state, step, asked_at)
            except ModelShelfError as error:
                if (
                    change := state.changes.get(step.version)
                ) and change.version == revision.version:
                    state.changes[step.version] = change._replace(failed_digest=revision.digest)
                self._lookups.record_failure(state, step.version, None, error)
            else:
                if not isinstance(step.version, int):
                    self._lookups.record_answer(state, lookup, lookup.passed_over)

    async def _apply(self, state: ModelState, step: Step, asked_at: float) -> None:
        """A refresh also applies KEEP, since the swap sees that the files are still there."""
        followed = state.followed()
        if step.version not in followed or step.action is Action.WAIT:  # It may have been evicted.
            return
        if isinstance(step.outcome, Revision):
            await self._models.swap(state, step.version, step.outcome, asked_at)
        elif isinstance(step.version, str):
            self._models.drop_label(state, step.version, asked_at)
        elif snapshot := followed[step.version]:
            self._models.withdraw(state, snapshot, asked_at)


def _followed(state: ModelState, lookup: Lookup) -> policy.Serving:
    """Without a version that was loaded while the source was being asked about the others."""
    return {v: snapshot for v, snapshot in state.followed().items() if v in lookup.outcomes}


def _first_error(state: ModelState, steps: list[Step], lookup: Lookup) -> ModelShelfError | None:
    """Why the model does not serve what its source has. A deleted version or label is none."""
    for version, _, outcome in steps:
        if isinstance(outcome, Refusal):
            if version is None or not (outcome.is_deletion and lookup.versions):
                return outcome.error
            continue
        tried = change.failed_digest if (change := state.changes.get(version)) else ""
        if failure := state.failures.last(outcome.digest) or state.failures.last(tried):
            return failure.error()
    return lookup.passed_over
