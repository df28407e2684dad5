"""Brings what serves in line with the source: at once on request, and warily on a poll."""

import asyncio
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from ...base import logs
from ...base.tasks import Flights, for_each
from ...cache.index import Inventory, Model
from ...catalog.catalog import Catalog, Outcome, Refusal, Resolution
from ...contract.errors import (
    CacheFull,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
)
from ...contract.wire import Refreshed
from ...fetch.pipeline import SMALL_MODEL_BYTES
from ...shared.backoff import Failure
from ..models import Resolver

_BACKGROUND_FETCHES = 4  # half of the slots for large fetches, so that misses have the rest

Version = int | None  # None is the latest


@dataclass
class _Change:
    """What a poll saw in place of what serves."""

    seen: str
    version: int | None = None
    failure: Failure | None = None


class Refresher:
    def __init__(self, catalog: Catalog, inventory: Inventory, resolver: Resolver) -> None:
        self.outages = 0  # that polls have met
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
        with logs.caused_by("a refresh"):
            return await self._resolver.run(object(), lambda: self._refresh(name))

    async def poll(self, name: str, interval: float) -> None:
        """Returns after the listing. A change that was also there last time is then fetched."""
        asked_at, earlier = time.monotonic(), self._changes.pop(name, {})
        followed = self._followed(name)
        passed = [change.version] if (change := earlier.get(None)) else []
        # A rejection must last until a lower version has been seen twice.
        since = asked_at - 3 * interval
        try:
            found = await self._resolver.survey(name, {*followed, *passed}, since)
        except ModelShelfError as error:
            self.outages += 1
            self._changes[name] = earlier
            self._resolver.note_failure(name, None, error)
            return
        outcomes, changes = {version: found[version] for version in followed}, {}
        for version, outcome in outcomes.items():
            if self._confirms(name, version, outcome, asked_at):
                continue
            before, now = earlier.get(version), self._change(name, version, outcome)
            changes[version] = before if before and before.seen == now.seen else now
            if changes[version] is not before:
                if version is None and before and (step := self._step(name, before, found)):
                    self._adopt_soon(name, None, step, asked_at, before)
            elif not self._goes_with_latest(name, version, outcomes):
                self._adopt_soon(name, version, outcome, asked_at, changes[version])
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
        if not (changed := before is None or before.revision != latest.revision):
            told = f"{name!r} is still served by version {latest.version}, after a refresh"
            logs.note("refresh", name, told, version=latest.version, reason=logs.cause.get())
        return {
            "changed": changed,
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

    def _change(self, name: str, version: Version, outcome: Outcome) -> _Change:
        if isinstance(outcome, Refusal):
            return _Change(str(outcome.error))
        revision, old = outcome.revision, self._resolver.serving(name, version)
        # A log that grows beside the versions must not keep a rollback from standing still.
        same = old and old.version == revision.version
        return _Change(revision.digest if same else revision.own_digest, revision.version)

    def _step(self, name: str, before: _Change, found: dict[Version, Outcome]) -> Outcome | None:
        """Where versions come faster than polls, the last poll's latest has stood still."""
        old, step, newest = self._resolver.serving(name, None), found[before.version], found[None]
        if not (old and isinstance(step, Resolution) and isinstance(newest, Resolution)):
            return None
        on_the_way = old.version < step.revision.version < newest.revision.version
        return step if on_the_way and step.revision.own_digest == before.seen else None

    def _adopt_soon(
        self, name: str, version: Version, outcome: Outcome, asked_at: float, change: _Change
    ) -> None:
        async def adopt() -> None:
            try:
                async with self._slots if self._is_large_download(outcome) else nullcontext():
                    await self._apply(name, version, outcome, asked_at)
            except ModelShelfError as error:
                change.failure = Failure.of(error, change.failure)
                self._resolver.checks.note_failure(name, error)
            else:
                change.failure = None
                if version is None and isinstance(outcome, Resolution):
                    self._resolver.note_answer(name, outcome)

        if not (change.failure and change.failure.is_fresh):
            self._adopting.start((name, version, change.seen), adopt)

    def _is_large_download(self, outcome: Outcome) -> bool:
        if isinstance(outcome, Refusal) or outcome.revision.is_in_place:
            return False
        revision = outcome.revision
        return revision.size > SMALL_MODEL_BYTES and not self._inventory.copy_of(revision)

    async def _apply(self, name: str, version: Version, outcome: Outcome, asked_at: float) -> None:
        if version not in self._followed(name):  # It was evicted meanwhile.
            return
        if isinstance(outcome, Resolution):
            await self._resolver.swap_in(name, version, outcome.revision, asked_at)
            return
        snapshot = None if version is None else self._resolver.serving(name, version)
        # A cached copy outlasts a flawed upload, but a local model may be that very upload.
        if snapshot and (_is_deletion(outcome) or snapshot.path == outcome.local_path):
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
        return not _is_deletion(outcomes.get(None))

    def _note(
        self, name: str, outcomes: dict[Version, Outcome], changes: dict[Version, _Change]
    ) -> None:
        errors = [
            outcome.error
            for version, outcome in outcomes.items()
            if isinstance(outcome, Refusal) and (version is None or not _is_deletion(outcome))
        ]
        errors += [change.failure.error() for change in changes.values() if change.failure]
        if answer := next((o for o in outcomes.values() if isinstance(o, Resolution)), None):
            self._resolver.note_answer(name, answer, next(iter(errors), None))
        elif errors:
            self._resolver.checks.note_failure(name, errors[0])


def _is_deletion(outcome: Outcome | None) -> bool:
    return isinstance(outcome, Refusal) and isinstance(outcome.error, ModelNotFound)
