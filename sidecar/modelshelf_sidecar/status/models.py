"""What the sidecar says about itself and its models."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from itertools import islice

from cachetools import TTLCache

from ..base.tasks import for_each, in_steps
from ..cache.index import Model
from ..contract.errors import BadRequest, ChecksumMismatch, ModelNotFound, ModelShelfError
from ..contract.wire import ModelPage, ModelStatus, Problem, State, Stats, problem
from ..service.shelf import Shelf
from .checked import checked

_PAGING_SECONDS = 300
_BETWEEN_HITS = 16  # models that a listing describes at a time


class Reports:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._sorted: list[str] = []
        # The repository's names, kept between the pages of one listing.
        self._listed: TTLCache[None, tuple[list[str], str | None]] = TTLCache(1, _PAGING_SECONDS)

    def stats(self) -> Stats:
        shelf = self._shelf
        return {
            "disk": shelf.room.disk_stats(),
            "hits": shelf.hits + shelf.predictors.hits,
            "memory_hits": shelf.predictors.hits,
            "misses": shelf.misses,
            "evictions": shelf.cache.evictions,
            "fetches": shelf.fetcher.completed,
            "bytes_fetched": shelf.fetcher.meter.bytes,
            "bytes_saved": shelf.fetcher.bytes_saved,
            "polls": shelf.poller.polls,
            "oldest_check": shelf.poller.oldest_check,
            "models": shelf.inventory.models_present,
            "leases": len(shelf.leases),
            "pins": len(shelf.inventory.pinned),
            "refresh_blocked": len(shelf.refresh_blocked()),
            "predictors": shelf.predictors.summaries(),
        }

    async def model(self, name: str, ask_source: bool) -> ModelStatus:
        """Otherwise the source is asked only about a name that is new to the sidecar."""
        shelf = self._shelf
        known = shelf.resolver.model(name) or shelf.resolver.checks.get(name)
        if not ask_source and (known or name in shelf.fetcher.running):
            status = self.status(name)
        else:
            status = await shelf.resolver.run(object(), lambda: self._status_at_source(name))
        here = {(s.revision, s.path): s for s in (shelf.resolver.model(name) or Model()).snapshots}
        for shown in status["snapshots"]:
            snapshot = here.get((shown["revision"], shown["path"]))
            shown["checked"] = await asyncio.to_thread(checked, snapshot) if snapshot else []
        return status

    async def page(self, everything: bool, brief: bool, after: str, limit: int) -> ModelPage:
        """With `brief`, the source is asked for the names alone."""
        page = partial(self._page, everything, everything and not brief, after, limit)
        # What waits for the source counts against the limit on those that do.
        return await (self._shelf.resolver.run(object(), page) if everything else page())

    async def _page(self, everything: bool, ask_each: bool, after: str, limit: int) -> ModelPage:
        names, notice = await self._all_names(after) if everything else (self._known_names(), None)
        start = bisect_right(names, after)
        wanted = names[start : start + limit]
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
            "next": wanted[-1] if start + limit < len(names) else None,
            "notice": notice,
        }

    def names_with_failed(self) -> list[str]:
        """Also the last that failed before anything of them was here."""
        return self._known_names(self._shelf.resolver.checks.failed)

    def error(self, name: str) -> Problem | None:
        return self._own_error(name) or self._shelf.predictors.failure(name)

    def _own_error(self, name: str) -> Problem | None:
        check, model = self._shelf.resolver.checks.get(name), self._shelf.resolver.model(name)
        return (check and check.error) or (_damage(model) if model else None)

    def _known_names(self, besides: Iterable[str] = ()) -> list[str]:
        """Names are only ever added to the inventory, so the sorted ones are kept."""
        shelf, by_name = self._shelf, self._shelf.inventory.by_name
        if len(self._sorted) != len(by_name):
            self._sorted += islice(by_name, len(self._sorted), None)
            self._sorted.sort()
        others = {*shelf.catalog.named, *shelf.inventory.pinned, *shelf.fetcher.running, *besides}
        more = [name for name in others if name not in by_name]
        return sorted(self._sorted + more) if more else self._sorted

    async def _all_names(self, after: str) -> tuple[list[str], str | None]:
        if not after or (listed := self._listed.get(None)) is None:
            listed = self._listed[None] = await self._shelf.catalog.names()
        return listed

    async def _status_at_source(self, name: str) -> ModelStatus:
        try:
            found = await self._shelf.catalog.resolve(name, None)
        except (ModelNotFound, BadRequest):
            raise
        except ModelShelfError as error:
            status = self.status(name)
            status["last_error"] = problem(error)
            status["state"] = "failed" if status["state"] == "absent" else status["state"]
            return status
        status = self.status(name)
        status["versions"], status["last_checked"] = found.versions, time.time()
        status["held_below"] = found.held_below
        if status["latest"] is None:
            revision = found.revision
            status["latest"], status["format"] = revision.version, revision.format
            status["bytes"] = revision.size
        return status

    def status(self, name: str) -> ModelStatus:
        shelf = self._shelf
        model = shelf.resolver.model(name) or Model()
        check = shelf.resolver.checks.get(name)
        running = shelf.fetcher.running.get(name, [])
        shown = model.latest or (model.current[max(model.current)] if model.current else None)
        error = self._own_error(name)
        state: State = "absent"
        if shown:
            state = "cached" if shown.folder else "local"
        elif running:
            state = "fetching"
        elif error:
            state = "failed"
        return {
            "name": name,
            "state": state,
            "pinned": name in shelf.inventory.pinned,
            "latest": model.latest.version if model.latest else None,
            "held_below": check.held_below if check else None,
            "versions": sorted({*(check.versions if check else ()), *model.current}),
            "format": shown.format if shown else None,
            "bytes": shown.size if shown else None,
            "snapshots": [
                {
                    "version": snapshot.version,
                    "revision": snapshot.revision,
                    "path": snapshot.path,
                    "bytes": snapshot.size,
                    "held_by": list(shelf.inventory.holders(snapshot)),
                    "checking": snapshot in shelf.audit.pending,
                }
                for snapshot in model.snapshots
            ],
            "fetches": [
                {"version": p.revision.version, "bytes": p.revision.size, "fetched": p.fetched}
                for p in running
            ],
            "predictors": shelf.predictors.serving(name),
            "last_error": error or shelf.predictors.failure(name),
            "last_checked": check.at if check else None,
        }


def _damage(model: Model) -> Problem | None:
    if not model.damage:
        return None
    version, cause = model.damage[0]["version"], model.damage[0]["message"]
    return problem(ChecksumMismatch(f"version {version} was withdrawn: {cause}"))
