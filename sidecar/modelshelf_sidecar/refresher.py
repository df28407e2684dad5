"""Brings what serves in line with the source: at once on request, and warily on a poll."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from .catalog import Catalog, Outcome, Resolution
from .contract.backoff import Failure
from .contract.errors import (
    CacheFull,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
)
from .contract.wire import Refreshed
from .inventory import Inventory, Model
from .resolver import Resolver
from .tasks import Flights, for_each

_BACKGROUND_FETCHES = 4  # half of the slots for large fetches, so that misses have the rest

Version = int | None  # None is the latest


@dataclass
class _Change:
    """What a poll saw in place of what serves."""

    seen: str
    failure: Failure | None = None


class Refresher:
    def __init__(self, catalog: Catalog, inventory: Inventory, resolver: Resolver) -> None:
        self.awaited: set[str] = set()  # preloads that an outage has put off
        self._catalog, self._inventory, self._resolver = catalog, inventory, resolver
        self._changes: dict[str, dict[Version, _Change]] = {}
        self._adopting: Flights[tuple[str, Version, str], None] = Flights()
        self._slots = asyncio.Semaphore(_BACKGROUND_FETCHES)

    def follows(self, name: str) -> bool:
        if not (versions := self._followed(name)):
            self._changes.pop(name, None)
        return bool(versions)

    def has_seen_change(self, name: str) -> bool:
        return any(not change.failure for change in self._changes.get(name, {}).values())

    async def refresh(self, name: str) -> Refreshed:
        # Under a key of its own: a question that is already on its way may predate the change.
        return await self._resolver.run(object(), lambda: self._refresh(name))

    async def poll(self, name: str) -> None:
        """Returns after the listing. A change that was also there last time is then fetched."""
        asked_at, earlier = time.monotonic(), self._changes.pop(name, {})
        try:
            outcomes = await self._resolver.survey(name, self._followed(name))
        except ModelShelfError as error:
            self._changes[name] = earlier
            self._resolver.note_failure(name, None, error)
            return
        changes: dict[Version, _Change] = {}
        for version, outcome in outcomes.items():
            if self._confirms(name, version, outcome, asked_at):
                continue
            seen = outcome.revision.digest if isinstance(outcome, Resolution) else str(outcome)
            if (change := earlier.get(version)) is None or change.seen != seen:
                changes[version] = _Change(seen)
                continue
            changes[version] = change
            resting = change.failure and change.failure.is_fresh
            if not resting and not self._goes_with_latest(name, version, outcomes):
                adopt = partial(self._adopt, name, version, outcome, asked_at, change)
                self._adopting.start((name, version, seen), adopt)
        if changes:
            self._changes[name] = changes
        self._note(name, outcomes, changes)

    async def stop(self) -> None:
        await self._adopting.cancel()

    async def _refresh(self, name: str) -> Refreshed:
        before = self._resolver.serving(name, None)
        self._resolver.forgive(name)
        self._changes.pop(name, None)
        try:
            latest = await self._resolver.resolve(name, None)
        except (ModelNotFound, InvalidModel):
            await self._recheck(name, self._followed(name))
            raise
        with self._inventory.holding(latest):
            others = set(self._followed(name)) - {None, latest.version}
            await self._recheck(name, list(others))
        return {
            "changed": before is None or before.revision != latest.revision,
            "version": latest.version,
            "revision": latest.revision,
        }

    async def _recheck(self, name: str, versions: list[Version]) -> None:
        if not (model := self._resolver.model(name)) or not model.current or not versions:
            return
        asked_at = time.monotonic()
        outcomes = await self._resolver.survey(name, versions)

        async def recheck(version: Version) -> None:
            if version is not None and not self._goes_with_latest(name, version, outcomes):
                with suppress(InvalidModel, CacheFull, ModelTooLarge):  # The old one serves on.
                    await self._apply(name, version, outcomes[version], asked_at)

        await for_each(outcomes, recheck, at_once=8)

    async def _adopt(
        self, name: str, version: Version, outcome: Outcome, asked_at: float, change: _Change
    ) -> None:
        try:
            if not isinstance(outcome, Resolution):
                return await self._apply(name, version, outcome, asked_at)
            async with self._slots:
                await self._apply(name, version, outcome, asked_at)
        except ModelShelfError as error:
            change.failure = Failure.of(error, change.failure)
            self._resolver.note_failure(name, version, error)
        else:
            change.failure = None
            if version is None:
                self._resolver.note_answer(name, outcome)

    async def _apply(self, name: str, version: Version, outcome: Outcome, asked_at: float) -> None:
        if version not in self._followed(name):  # It was evicted meanwhile.
            return
        if isinstance(outcome, Resolution):
            await self._resolver.swap_in(name, version, outcome.revision, asked_at)
            return
        snapshot = None if version is None else self._resolver.serving(name, version)
        # A cached copy outlasts a flawed upload, but a local model is that very upload.
        if snapshot and (isinstance(outcome, ModelNotFound) or not snapshot.folder):
            self._resolver.withdraw(name, snapshot, asked_at)

    def _followed(self, name: str) -> list[Version]:
        model = self._resolver.model(name) or Model()
        if model.latest:
            self.awaited.discard(name)
        if model.latest or name in self._inventory.pinned or name in self.awaited:
            return [None, *model.current]
        return [*model.current]

    def _confirms(self, name: str, version: Version, outcome: Outcome, asked_at: float) -> bool:
        model = self._resolver.model(name) or Model()
        snapshot = model.serving(version)
        if not (snapshot and isinstance(outcome, Resolution) and outcome.revision.is_in(snapshot)):
            return False
        model.is_news(version, asked_at)  # So a fetch from before a rollback is not swapped in.
        return True

    def _goes_with_latest(
        self, name: str, version: Version, outcomes: dict[Version, Outcome]
    ) -> bool:
        """The cached latest stays until another takes its place, or the whole model is gone."""
        latest = self._resolver.serving(name, None)
        if not latest or latest.version != version or not latest.folder:
            return False
        return not isinstance(outcomes.get(None), ModelNotFound)

    def _note(
        self, name: str, outcomes: dict[Version, Outcome], changes: dict[Version, _Change]
    ) -> None:
        errors = [o for o in outcomes.values() if not isinstance(o, Resolution)]
        errors += [change.failure.error() for change in changes.values() if change.failure]
        if answer := next((o for o in outcomes.values() if isinstance(o, Resolution)), None):
            self._resolver.note_answer(name, answer, next(iter(errors), None))
        elif errors:
            self._resolver.note_failure(name, None, errors[0])
