"""What the sidecar says about its models, one by one and in pages."""

import time
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress

from ..base import threads
from ..base.tasks import for_each, in_steps
from ..cache.index import CachedModel
from ..catalog.lookup import Held, Refusal
from ..contract.errors import BadRequest, ChecksumMismatch, ModelNotFound, ModelShelfError
from ..contract.wire import ModelPage, ModelStatus, Problem, SnapshotStatus, State, problem
from ..service.shelf import Shelf
from ..store.snapshot import Snapshot
from .checked import checked

_PAGING_SECONDS = 300  # how long the repository's names are kept, for the pages of one listing
_BETWEEN_HITS = 16  # models that a listing describes at a time
_NOTHING = CachedModel("")

_Names = tuple[list[str], str | None]  # and a notice


class ModelStatuses:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._table = shelf, shelf.table
        self._listed: tuple[float, _Names] | None = None

    async def model(self, name: str, ask_source: bool) -> ModelStatus:
        """Without `ask_source`, the source is asked only about a name that is new to us."""
        state = self._table.get(name)
        is_known = self._table.cached(name) or (state and (state.check or state.fetches))
        if is_known and not ask_source:
            status = self.status(name)
        else:
            async with self._shelf.models.waiting():
                status = await self._status_at_source(name)
                if ask_source and (latest := status["latest"]) is not None:
                    status["served_before"] = await self._served_before(name, latest)
        here = {(s.revision, s.path): s for s in (self._table.cached(name) or _NOTHING).snapshots}
        for shown in status["snapshots"]:
            snapshot = here.get((shown["revision"], shown["path"]))
            shown["checked"] = await threads.CACHE_FOLDER.run(checked, snapshot) if snapshot else []
        return status

    async def page(self, everything: bool, brief: bool, after: str, limit: int) -> ModelPage:
        """With `everything` the source is asked, and with `brief` for the names alone."""
        if not everything:
            return await self._page((self._known_names(), None), False, after, limit)
        async with self._shelf.models.waiting():
            return await self._page(
                await self._all_names(may_be_old=bool(after)), not brief, after, limit
            )

    def status(self, name: str) -> ModelStatus:
        record, model = self._table.get(name), self._table.cached(name) or _NOTHING
        check, fetches = (record.check, record.fetches) if record else (None, [])
        shown = model.latest or (model.current[max(model.current)] if model.current else None)
        error = self._own_error(name)
        state: State = "absent"
        if shown:
            state = "cached" if shown.folder else "local"
        elif fetches:
            state = "fetching"
        elif error and error["code"] != ModelNotFound.code:
            state = "failed"
        status: ModelStatus = {
            "name": name,
            "state": state,
            "pinned": name in self._table.pins,
            "latest": model.latest.version if model.latest else None,
            "held_below": None,
            "versions": sorted({*(check.versions if check else ()), *model.current}),
            "format": shown.format if shown else None,
            "bytes": shown.size if shown else None,
            "snapshots": list(map(self._snapshot_status, model.snapshots)),
            "fetches": [
                {"version": p.revision.version, "bytes": p.revision.size, "fetched": p.fetched}
                for p in fetches
            ],
            "predictors": self._shelf.reports.serving(name),
            "last_error": error or self._shelf.reports.first_failure(name),
            "last_checked": check.at if check else None,
        }
        if traffic := self._shelf.predictors.traffic(name):
            status["traffic"] = traffic
        if record and model.labels:
            status["labels"] = record.labels()
        return _with_hold(status, check.held if check else None)

    async def names_at_source(self) -> list[str]:
        """As they were up to five minutes ago."""
        return (await self._all_names(may_be_old=True))[0]

    def error(self, name: str) -> Problem | None:
        return self._own_error(name) or self._shelf.reports.first_failure(name)

    def names_with_failed(self) -> list[str]:
        """Also the last names that failed before anything of them was here."""
        return self._known_names(self._table.failed)

    async def _page(self, listed: _Names, ask_each: bool, after: str, limit: int) -> ModelPage:
        names, notice = listed
        start = bisect_right(names, after)
        wanted, is_last = names[start : start + limit], start + limit >= len(names)
        statuses: dict[str, ModelStatus] = {}

        async def describe(name: str) -> None:
            try:
                statuses[name] = await self._status_at_source(name)
            except ModelNotFound:
                if name in self._shelf.catalog.named:  # Otherwise it is an empty folder.
                    statuses[name] = self.status(name)

        if ask_each:
            await for_each(wanted, describe, at_once=16)
        else:
            async for name in in_steps(wanted, _BETWEEN_HITS):
                statuses[name] = self.status(name)
        return {
            "models": [statuses[name] for name in wanted if name in statuses],
            "next": None if is_last else wanted[-1],
            "notice": notice,
        }

    def _known_names(self, besides: Iterable[str] = ()) -> list[str]:
        table = self._table
        others = {*self._shelf.catalog.named, *table.pins, *table.fetching, *besides}
        more = [name for name in others if not ((state := table.get(name)) and state.cached)]
        return sorted(table.linked_names() + more) if more else table.linked_names()

    async def _all_names(self, may_be_old: bool) -> _Names:
        if not (may_be_old and self._listed and time.monotonic() < self._listed[0]):
            names = await self._shelf.catalog.names()
            self._listed = time.monotonic() + _PAGING_SECONDS, names
        return self._listed[1]

    async def _status_at_source(self, name: str) -> ModelStatus:
        try:
            lookup = await self._shelf.lookups.preview(name)
            found = lookup.outcomes[None]
            has_no_latest = isinstance(found, Refusal) and found.is_deletion and lookup.versions
            revision = None if has_no_latest else lookup.revision(None)
        except (ModelNotFound, BadRequest):
            raise
        except ModelShelfError as error:
            status = self.status(name)
            status["last_error"] = problem(error)
            status["state"] = "failed" if status["state"] == "absent" else status["state"]
            return status
        status = self.status(name)
        status["versions"], status["last_checked"] = lookup.versions, time.time()
        if revision and status["latest"] is None:
            status["latest"], status["format"] = revision.version, revision.format
            status["bytes"] = revision.size
        return _with_hold(status, lookup.held)

    async def _served_before(self, name: str, version: int) -> list[int]:
        with suppress(ModelShelfError):
            return await self._shelf.catalog.served_before(name, version)
        return []

    def _own_error(self, name: str) -> Problem | None:
        state, model = self._table.get(name), self._table.cached(name)
        if state and state.check and state.check.error:
            return state.check.error
        if not (model and model.damage):
            return None
        version, cause = model.damage[0]["version"], model.damage[0]["message"]
        return problem(ChecksumMismatch(f"version {version} was withdrawn: {cause}"))

    def _snapshot_status(self, snapshot: Snapshot) -> SnapshotStatus:
        return {
            "version": snapshot.version,
            "revision": snapshot.revision,
            "path": snapshot.path,
            "bytes": snapshot.size,
            "held_by": list(self._shelf.index.holders(snapshot)),
            "checking": snapshot.checking,
        }


def _with_hold(status: ModelStatus, held: Held | None) -> ModelStatus:
    if held:
        status["held_below"], status["held_by"] = held
    else:
        status["held_below"] = None
        status.pop("held_by", None)
    return status
